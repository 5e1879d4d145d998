"""A whole export: from a bundle to a folder that needs no Python."""

import time
from pathlib import Path

from precast.compiler.disk import CODE_BYTES, require_room
from precast.compiler.export import toolchain
from precast.compiler.export.description import Description
from precast.compiler.export.variants import VariantJob, export_target
from precast.compiler.processes import start_jobs
from precast.compiler.progress import SILENT, Progress
from precast.runtime.bundle.files import Contents
from precast.runtime.bundle.manifest import WEIGHTS
from precast.runtime.bundle.writing import (
    Kind,
    describe_os_error,
    publish,
    require_replaceable,
    staging_folder,
    write_file,
)
from precast.runtime.errors import CompileError

EXPORT = Kind("an export", lambda folder: {WEIGHTS, *toolchain.FILES} if (folder / "precast.pc").exists() else set())


class Export:
    """Making one refuses a target or an output, before any model is downloaded."""

    def __init__(self, output: Path, target: str, progress: Progress = SILENT) -> None:
        require_replaceable(output, packed=False, kind=EXPORT)
        self._output, self._target, self._progress = output, export_target(target), progress
        self._toolchain = toolchain.Toolchain(self._target)

    def write(self, bundle: Path, tokens_only: bool = False) -> None:
        """A failure raises `PrecastError`, and leaves the output as it was."""
        contents, start = Contents(bundle), time.monotonic()
        manifest = contents.manifest
        self._progress.say(f"Exporting {manifest.name}: {manifest.quantization} weights, target {self._target.name}")
        try:
            description = Description(contents, tokens_only)
        except CompileError as error:
            raise CompileError(f"Cannot export {manifest.name}. {error}") from None
        try:
            with staging_folder(self._output) as staging:
                require_room(self._output, staging, description.file_bytes + 5 * CODE_BYTES)
                (folder := staging / "export").mkdir()
                self._toolchain.build(*self._generate(description, staging, folder), staging, folder)
                publish(folder, self._output, EXPORT)
        except OSError as error:
            raise CompileError(describe_os_error(error, self._output)) from None
        self._progress.say(f"Exported {manifest.name} in {time.monotonic() - start:.0f} s")

    def _generate(self, description: Description, scratch: Path, folder: Path) -> tuple[list[Path], list[Path]]:
        """Write the weights into a folder, and return the model's C sources and objects, which are in `scratch`."""
        jobs = [
            VariantJob(
                network=description.network,
                tensors=description.tensors,
                functions=description.functions(),
                target=self._target.name,
                variant=variant.name,
                output=str(scratch / f"{variant.name}.o"),
            )
            for variant in self._target.variants
        ]
        with start_jobs(jobs, busy=False) as finish_jobs:
            write_file(folder / WEIGHTS, description.weights())
            self._progress.say(f"Building code for {', '.join(job.variant for job in jobs)}")
            finish_jobs()
        source, objects = scratch / "description.c", [Path(job.output) for job in jobs]
        source.write_text(description.source(self._target.variants), encoding="utf-8")
        return [source, *(each.with_suffix(".c") for each in objects)], objects
