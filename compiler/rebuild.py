"""The child process that gives a bundle of another release new libraries, in the cache, and prints their place."""

import os
import sys
from pathlib import Path

from precast.compiler.build import compile
from precast.compiler.cache import cached_bundle
from precast.runtime.bundle.files import Contents
from precast.runtime.errors import PrecastError


def rebuilt(bundle: Path) -> Path:
    target = Contents(bundle).manifest.target
    # The copy stays on this machine, so one CPU variant is enough.
    name = "native" if target.device == "cpu" else target.name
    return cached_bundle(bundle, lambda output: compile(bundle, output, target=name), target=name)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(os.fsencode(rebuilt(Path(sys.argv[1]))))
    except PrecastError as error:
        sys.exit(str(error))
