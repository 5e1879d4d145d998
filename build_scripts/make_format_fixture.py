"""Write the tiny packed bundle of the current format that every later release must open or rebuild.

    python build_scripts/make_format_fixture.py

Run it when the format's version changes, and keep the older files. Never remake the file of a released format.
"""

import sys
import tempfile
from pathlib import Path

from precast.compiler import compile
from precast.runtime.bundle.manifest import FORMAT_VERSION

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support.checkpoints import write_tiny_checkpoint
from support.reference import FIXTURES, TINY_CHECKPOINTS

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        source = write_tiny_checkpoint(Path(folder, "tiny"), **TINY_CHECKPOINTS["tiny-biased-f16"])
        # q4 holds 4-bit layers, an 8-bit embedding and head, and float vectors.
        output = FIXTURES / f"format-{FORMAT_VERSION}.precast"
        print(compile(source, output, quant="q4", calibration="none", target="x86-64", progress=True))
