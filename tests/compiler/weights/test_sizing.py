"""`--max-size`, from the choice of formats to whole bundles."""

import contextlib
import io
import itertools
import re

import pytest

from precast.compiler import compile
from precast.compiler.cache import Recipe
from precast.compiler.options import read_size
from precast.compiler.weights.allocation import DISTORTION, LADDER, allocate
from precast.compiler.weights.tensors import size_in
from precast.models.ops import Weight
from precast.runtime import Model
from precast.runtime.bundle.bundle import Bundle
from precast.runtime.engine.comparison import built_in_text, compare
from precast.runtime.errors import BundleError, CompileError
from support.exports import exported, printed, printed_by_python
from support.families import CASES
from support.gpu import Gpu

TEXT = "The shop on the corner is shut until the morning, so we walked down to the river and back. " * 6
IDLE = {"1.mlp.down_proj.weight": 0.01}
"""The last MLP then adds next to nothing."""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "mes données.txt").write_text(TEXT, encoding="utf-8-sig")
    return path


def smallest_size(source, output):
    with pytest.raises(CompileError, match="does not fit in") as refusal:
        compile(source, output, max_size="1KB")
    assert not output.exists()
    return read_size(re.search(r"smallest --max-size is ([\d.]+MB)", str(refusal.value))[1])


def divergence(reference, bundle):
    return compare(Bundle.open(reference), Bundle.open(bundle), built_in_text(), 1).kl


@pytest.fixture(scope="module")
def sized(tiny_checkpoint, tmp_path_factory, text):
    source, output = tiny_checkpoint(test_gains=IDLE), tmp_path_factory.mktemp("sized") / "bundle"
    limit = int(1.5 * smallest_size(source, output))
    with contextlib.redirect_stderr(io.StringIO()) as said:
        compile(source, output, max_size=limit, calibration=text, progress=True)
    return output, limit, said.getvalue()


def test_weights_fill_the_size_and_the_matrices_that_matter_least_have_fewest_bits(sized):
    output, limit, _ = sized
    assert 0.97 * limit < (output / "weights.safetensors").stat().st_size <= limit
    bits = {each.name: each.format.bits for each in Bundle.open(output).manifest.tensors if each.rotation}
    for name in ("gate", "up", "down"):
        assert bits[f"model.layers.1.mlp.{name}_proj.weight"] == 2 < bits[f"model.layers.0.mlp.{name}_proj.weight"]


def test_printed_divergence_is_what_compare_finds(sized, tiny_bundle):
    output, _, said = sized
    printed = float(re.search(r"KL divergence from the checkpoint is ([\d.]+),", said)[1])
    assert printed == pytest.approx(divergence(tiny_bundle("none", test_gains=IDLE), output), rel=0.2)


def test_answer_has_the_same_bits_alone_and_chunked(sized):
    answers = []
    for batch in (7, 512):
        with Model(sized[0], max_batch_tokens=batch) as model:
            answers.append(model.generate(TEXT[:80], max_tokens=5, temperature=0, logprobs=3, ignore_eos=True).logprobs)
    assert answers[0] == answers[1]


@pytest.mark.matrix
@pytest.mark.parametrize("name", CASES)
def test_with_room_for_8_bits_a_family_is_about_as_accurate_as_q8(tiny_checkpoint, family_bundle, tmp_path, text, name):
    output, reference = tmp_path / "bundle", family_bundle(name)
    source = tiny_checkpoint(**CASES[name].config)
    compile(source, output, max_size="1GB", kv_dtype=CASES[name].kv_dtype, calibration=text)
    assert divergence(reference, output) < 1.5 * divergence(reference, family_bundle(name, "q8"))


def test_allocation_is_near_the_best_of_all():
    sensitivities = {Weight(f"w{at}", (32 * (1 + at % 2), 256), "matrix"): 5.0**at for at in range(4)}

    def size(formats):
        return sum(map(size_in, formats, sensitivities))

    def effect(formats):
        return sum(DISTORTION[format] * each for format, each in zip(formats, sensitivities.values(), strict=True))

    choices = list(itertools.product(LADDER, repeat=4))
    for budget in range(size(choices[0]), size(choices[-1]) + 3000, 3000):
        chosen = list(allocate(sensitivities, budget).values())
        assert size(chosen) <= budget
        assert effect(chosen) <= 1.25 * min(effect(each) for each in choices if size(each) <= budget)


@pytest.mark.parametrize(
    ("given", "size"), [("700MB", 700_000_000), ("4.1 gb", 4_100_000_000), ("2GiB", 2**31), ("3G", 3e9), (1234, 1234)]
)
def test_sizes_as_people_write_them(given, size):
    assert read_size(given) == size


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_size": "large"}, "Give a size such as"),
        ({"max_size": -1}, "Give a size such as"),
        ({"max_size": "1GB", "quant": "q4"}, "Leave out --quant"),
        ({"max_size": "1GB", "calibration": "none"}, "measures the model on some text"),
    ],
)
def test_what_cannot_work_is_refused(tiny_checkpoint, tmp_path, options, cause):
    with pytest.raises(CompileError, match=cause):
        compile(tiny_checkpoint(), tmp_path / "bundle", **options)


def test_bundle_cannot_be_resized(sized, tmp_path):
    with pytest.raises(BundleError, match="Leave out --max-size"):
        compile(sized[0], tmp_path / "bundle", max_size="1GB")


@pytest.mark.matrix
@pytest.mark.parametrize("split", [None, 1])
def test_gpu_gives_nearly_the_logprobs_of_the_cpu(sized, tmp_path, split):
    scores = []
    for bundle in (sized[0], Gpu.emulating("cuda").rebuild(sized[0], tmp_path / "gpu", gpu_layers=split)):
        with Model(bundle, kv_cache_tokens=256) as model:
            scored = model.generate(TEXT[:40], max_tokens=1, logprobs=1, score_prompt=True)
            scores.append([each.value for each in scored.prompt_logprobs])
    assert scores[1] == pytest.approx(scores[0], abs=0.15)


@pytest.mark.matrix
def test_export_prints_what_python_does(sized):
    arguments = "Hello", "--seed=3", "--max-tokens=12"
    assert printed(exported(sized[0]) / "run", *arguments) == printed_by_python(sized[0], *arguments)


def test_each_size_has_its_own_entry_in_the_cache(tiny_checkpoint):
    first, same, other = (Recipe(tiny_checkpoint(), max_size=size).entry() for size in ("1GB", "1000MB", "999MB"))
    assert first == same != other != Recipe(tiny_checkpoint()).entry()
