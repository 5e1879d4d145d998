"""`org/repo:Q4_K_M`: one model among the many files of a repository on the hub."""

from precast.compiler.checkpoints.gguf.checkpoint import FORMS, GGUFCheckpoint, describe_unsupported
from precast.compiler.checkpoints.gguf.names import choose_file, choose_projector, list_names, part_names
from precast.compiler.checkpoints.hub import HubRepository, open_repository
from precast.compiler.checkpoints.repository import Repository
from precast.compiler.progress import Progress
from precast.runtime.errors import CompileError


def download_gguf(source: str, revision: str | None, progress: Progress) -> GGUFCheckpoint:
    repository, parts = find_gguf(source, revision, progress)
    first, *_ = map(repository.fetch, parts)
    projector = choose_projector(repository.files, parts[0])
    return GGUFCheckpoint(first, source, lambda: repository.fetch(projector) if projector else None)


def find_gguf(source: str, revision: str | None, progress: Progress) -> tuple[Repository, list[str]]:
    """The header is inside the weights, so what the repository's listing can refuse is refused first."""
    name, _, tag = source.partition(":")
    repository = open_repository(name, revision, progress)
    parts = part_names(choose_file(repository.files, tag, repository.location))
    if missing := [part for part in parts if part not in repository.files]:
        raise CompileError(f"{repository.location} lacks {list_names(missing)}. Choose another file, or try later.")
    architecture = repository.gguf_architecture if isinstance(repository, HubRepository) else None
    # The hub describes one file of a repository, which may be the vision projector.
    if architecture and architecture not in ("clip", *FORMS):
        raise CompileError(f"{name} {describe_unsupported(str(architecture))}")
    return repository, parts
