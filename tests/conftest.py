"""Compiled bundles for every test. They are kept in .pytest_cache until the compiler or their source changes."""

import functools
import hashlib
import inspect
import json
import os
import signal
from pathlib import Path

import pytest

from precast.compiler import compile
from precast.compiler.cache import cached_bundle
from precast.runtime.bundle.writing import locked
from support import adapters, checkpoints, seeing, tiny
from support.families import CASES

STORE = Path(__file__).parent.parent / ".pytest_cache" / "precast"

# A shell starts a background job with SIGINT ignored, which the commands that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    if "matrix" not in config.getoption("markexpr"):
        items[:] = [item for item in items if not item.get_closest_marker("matrix")]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep commands that tests run away from the user's own cache and choice of variant."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRECAST_CACHE", os.fspath(tmp_path_factory.mktemp("cache")))
        patch.delenv("PRECAST_VARIANT", raising=False)
        yield


@functools.cache
def stored_bundle(source, quant, kv_dtype, target, calibration):
    options = {"quant": quant, "kv_dtype": kv_dtype, "target": target, "calibration": calibration}
    return cached_bundle(source, lambda output: compile(source, output, **options), root=STORE, **options)


@pytest.fixture(scope="session")
def tiny_checkpoint():
    """A function from config overrides to a folder that tests share, and so must not change."""

    def get(**config_overrides):
        sources = (checkpoints, tiny, inspect.getmodule(checkpoints.model_type_of(config_overrides).draw))
        recipe = json.dumps(
            [checkpoints.tiny_config(**config_overrides), *map(inspect.getsource, sources)], sort_keys=True
        ).encode()
        folder = STORE / "checkpoints" / hashlib.sha256(recipe).hexdigest()[:12] / "tiny"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.parent):
            if not folder.exists():
                checkpoints.write_tiny_checkpoint(folder.with_name("partial"), **config_overrides).rename(folder)
        return folder

    return get


@pytest.fixture(scope="session")
def tiny_bundle(tiny_checkpoint):
    """A function that returns the path of a shared bundle of random weights, named `tiny`."""

    def get(quant="q8", kv_dtype="f16", *, target="native", **config_overrides):
        return stored_bundle(tiny_checkpoint(**config_overrides), quant, kv_dtype, target, "none")

    return get


@pytest.fixture(scope="session")
def family_bundle(tiny_bundle):
    """A function that returns the bundle of one of `CASES`, unquantized unless told otherwise."""

    def get(name, quant="none", **options):
        return tiny_bundle(quant, **{"kv_dtype": CASES[name].kv_dtype} | options, **CASES[name].config)

    return get


@pytest.fixture(scope="session")
def adapted_bundle(tiny_bundle):
    """A function that returns the tiny bundle with adapters, each of `TINY_ADAPTERS` and named for its last word."""

    @functools.cache
    def get(quant="q8", names=("wide", "narrow")):
        recipe = hashlib.sha256(inspect.getsource(adapters).encode()).hexdigest()[:12]
        folders = {name: STORE / "adapters" / recipe / name for name in names}
        for name, folder in folders.items():
            base, settings = adapters.TINY_ADAPTERS[f"tiny-lora-{name}"]
            folder.parent.mkdir(parents=True, exist_ok=True)
            with locked(folder.parent):
                if not folder.exists():
                    adapters.write_tiny_adapter(folder.with_name("partial"), base, **settings).rename(folder)
        source = tiny_bundle(quant, **base)
        return cached_bundle(
            source, lambda output: compile(source, output, adapters=folders), root=STORE, adapters=folders
        )

    return get


@pytest.fixture(scope="session")
def seeing_checkpoint():
    """A function from a name of `seeing.MODELS` to a folder that tests share."""

    def get(name):
        model = checkpoints.model_type_of(seeing.MODELS[name].text)
        sources = map(inspect.getsource, (seeing, checkpoints, tiny, inspect.getmodule(model.draw)))
        recipe = json.dumps([seeing.recording(name)["tower"], *sources]).encode()
        folder = STORE / "checkpoints" / hashlib.sha256(recipe).hexdigest()[:12] / name
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.parent):
            if not folder.exists():
                seeing.write_seeing_checkpoint(folder.with_name("partial"), name).rename(folder)
        return folder

    return get


@pytest.fixture(scope="session")
def seeing_bundle(seeing_checkpoint):
    def get(name, quant="none", kv_dtype="f32"):
        return stored_bundle(seeing_checkpoint(name), quant, kv_dtype, "native", "none")

    return get


@pytest.fixture(scope="session")
def smol_bundle():
    """A function that returns the path of SmolLM2-135M-Instruct's bundle. Mark its users `real_weights`."""

    def get(quant="q8", *, calibrated=False):
        return stored_bundle(checkpoints.SMOL, quant, "f16", "native", None if calibrated else "none")

    return get
