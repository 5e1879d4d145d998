"""Building libraries in other processes, while this one encodes weights. TVM's builders cannot share a process."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from precast.compiler.networks import DecoderNetwork, Network
from precast.runtime.bundle.manifest import Split, Tensor
from precast.runtime.errors import CompileError, PrecastError
from precast.runtime.host.resources import usable_cores

if TYPE_CHECKING:
    from precast.compiler.targets import TargetSpec


def spec_for(network: Network, target: "TargetSpec") -> "TargetSpec":
    split = isinstance(network, DecoderNetwork) and network.split != Split() and target.device != "cpu"
    return target.for_cpu_part() if split else target


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """The code of one variant. The module of a subclass calls `run_assigned` when it is run as a program."""

    network: Network
    tensors: tuple[Tensor, ...]
    target: str
    variant: str
    output: str

    def run(self) -> None:
        raise NotImplementedError


class LibraryJob(Job, frozen=True, kw_only=True):
    dump_ir: str | None

    def run(self) -> None:
        from precast.compiler.codegen.library import build_library
        from precast.compiler.targets import resolve_target

        target = spec_for(self.network, resolve_target(self.target))
        variant = next(variant for variant in target.variants if variant.name == self.variant)
        dump_ir = Path(self.dump_ir) if self.dump_ir else None
        module = self.network.trace(target.device)
        workspace_bytes = build_library(module, self.tensors, target, variant, Path(self.output), dump_ir)
        if target.device != "cpu":
            self._note.write_text(str(workspace_bytes))

    def take_workspace_bytes(self) -> int:
        """Return what a GPU's functions work in, whichever process has run the job."""
        size = int(self._note.read_text())
        self._note.unlink()
        return size

    @property
    def _note(self) -> Path:
        return Path(self.output).with_suffix(".workspace")


@contextmanager
def start_jobs(jobs: Sequence[Job], busy: bool) -> Iterator[Callable[[], None]]:
    """Yield a function that finishes the jobs. A caller that is not `busy` meanwhile does a share of them there."""
    busy = busy and usable_cores() > 1
    count = min(usable_cores() - busy, len(jobs))
    shares = [jobs[index::count] for index in range(count)]
    own = [] if busy else shares.pop(0)
    with ExitStack() as stack:
        workers = [stack.enter_context(_worker(share)) for share in shares]

        def finish() -> None:
            for job in own:
                job.run()
            for wait in workers:
                wait()

        yield finish


@contextmanager
def _worker(jobs: Sequence[Job]) -> Iterator[Callable[[], None]]:
    command = [sys.executable, "-P", "-m", type(jobs[0]).__module__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:

        def wait() -> None:
            output = process.communicate()[0].decode(errors="replace").strip()
            if process.returncode < 0:
                raise CompileError(
                    f"The process that builds the libraries was ended by signal {-process.returncode}, "
                    f"perhaps for lack of memory. {output}"
                )
            if process.returncode:
                raise CompileError(output)

        try:
            assert process.stdin is not None
            # Python's own JSON carries a path that is not valid UTF-8.
            process.stdin.write(json.dumps(msgspec.to_builtins(jobs)).encode() + b"\n")
            process.stdin.flush()
            yield wait
        finally:
            process.kill()


def run_assigned(kind: type[Job]) -> None:
    try:
        for assigned in json.loads(sys.stdin.readline()):
            msgspec.convert(assigned, kind).run()
    except (PrecastError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    run_assigned(LibraryJob)
