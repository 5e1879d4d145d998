"""What the name of a GGUF file says. The bundle cache asks too, so this imports nothing heavy."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from precast.runtime.errors import CompileError

MAGIC = b"GGUF"

_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.ASCII | re.IGNORECASE)
_TAG = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|[MN][XV]FP4\w*))$", re.IGNORECASE)
# A vision projector, an importance matrix and a draft model lie beside a model, under the same tags.
_COMPANION = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)-|imatrix\.gguf$|^imatrix", re.IGNORECASE)
_PROJECTOR_TAGS = [re.compile(rf"[-._]{tag}\b", re.IGNORECASE) for tag in ("F16", "BF16", "Q8_0", "F32")]
"""In order of preference."""


def is_gguf_file(path: str | os.PathLike[str]) -> bool:
    """Whether a path is meant as a GGUF file, sound or not. Ollama keeps them under a hash, with no suffix."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path's method raises on a name that is too long)
        return os.path.islink(path) and Path(path).suffix.lower() == ".gguf"  # noqa: PTH114
    with Path(path).open("rb") as file:
        return Path(path).suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def part_names(name: str) -> list[str]:
    """The names of all the parts of a split model, from that of any one. A whole file is its own only part."""
    if not (part := _PART.fullmatch(name)) or not (count := int(part["count"])):
        return [name]
    return [f"{part['stem']}-{number:05}-of-{count:05}{part['suffix']}" for number in range(1, count + 1)]


def model_name(name: str) -> str:
    part = _PART.fullmatch(name)
    return part["stem"] if part else re.sub(r"\.gguf$", "", name, flags=re.IGNORECASE)


def model_files(files: Collection[str]) -> list[str]:
    """One file for each model among these: a whole one, or the first part of a split one."""
    found = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({part_names(file)[0] for file in found if not _COMPANION.search(PurePosixPath(file).name)})


def tags(files: Collection[str]) -> dict[str, str]:
    """The file of each model, by the shortest tag that picks it: its quantization, or else its whole name."""
    found = {file: _TAG.search(model_name(PurePosixPath(file).name)) for file in model_files(files)}
    short = {file: tag[1].upper() for file, tag in found.items() if tag}
    unique = {file: tag for file, tag in short.items() if list(short.values()).count(tag) == 1}
    return {unique.get(file, file): file for file in found}


def choose_file(files: Collection[str], tag: str, location: str) -> str:
    """Return the file that a tag such as Q4_K_M picks. A tag may also be a file's own name."""
    if tag in files and tag.lower().endswith(".gguf"):
        return tag
    offered = tags(files)
    if not offered:
        raise CompileError(f"{location} has no GGUF file. Leave out ':{tag}', or give a repository that has one.")
    if tag.upper() in offered:
        return offered[tag.upper()]
    # A whole word, so that F16 does not pick BF16, nor Q4_K pick Q4_K_M.
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    matches = [file for file in offered.values() if word.search(model_name(file))]
    # Some repositories hold a model both whole and split.
    if len({model_name(file) for file in matches}) == 1:
        return min(matches, key=len)
    if matches:
        raise CompileError(f"{location} has several {tag} files. After the colon, give one of {', '.join(matches)}.")
    raise CompileError(f"{location} has no {tag} file. After the colon, give one of {', '.join(offered)}.")


def choose_projector(files: Collection[str], model: str) -> str | None:
    """Return the mmproj file that is named for a model, or else one named for none if there is no other model."""

    def stem(file: str) -> str:
        name = _TAG.sub("", re.sub(r"(?i)[-._]?mmproj", "", model_name(PurePosixPath(file).name)))
        return re.sub(r"^model$", "", name.strip("-._").lower())

    def rank(file: str) -> tuple[bool, int, str]:
        return not stem(file), next((at for at, tag in enumerate(_PROJECTOR_TAGS) if tag.search(file)), 9), file

    fitting = {stem(model), *([""] if {stem(model)}.issuperset(map(stem, model_files(files))) else [])}
    found = (file for file in files if re.search(r"(?i)mmproj[^/]*\.gguf$", file) and stem(file) in fitting)
    return min(found, key=rank, default=None)


def projector_beside(path: Path) -> Path | None:
    chosen = choose_projector([file.name for file in path.parent.glob("*.[gG][gG][uU][fF]")], path.name)
    return path.with_name(chosen) if chosen and path.suffix.lower() == ".gguf" else None


def describe_choices(files: Collection[str], hub_id: str | None) -> str | None:
    """Finish a sentence about a folder or a repository that was given in place of one of its GGUF files."""
    if not (offered := tags(files)):
        return None
    if hub_id is None:
        return f"holds GGUF files. Give the path of one of them: {list_names(list(offered.values()))}."
    example = "Q4_K_M" if "Q4_K_M" in offered else next(iter(offered))
    return f"holds GGUF files. Choose one, as in {hub_id}:{example}. It has {', '.join(offered)}."


def list_names(names: Sequence[str], shown: int = 8) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")
