"""Time the host's share of a GPU's decode step, on an 8B shape and a stand-in driver whose launches do nothing.

    python build_scripts/measure_host_time.py [--requests 128]

It needs g++ and no GPU. The figure is this thread's processor time in `EngineCore.step`, with default sampling.
"""

import argparse
import os
import statistics
import struct
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from qualifier.sections import Model, cache_for, open_model
from qualifier.shape import LLAMA_8B, write_shape

from precast.cli.benchmark.report import processor_name
from precast.cli.benchmark.workloads import Workload
from precast.compiler.codegen import nvcc
from support import emulator

NO_CODE = nvcc.FATBIN_MAGIC + struct.pack("<HHQ", 1, 16, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=128, choices=range(1, 129), metavar="N")
    parser.add_argument("--prompt-tokens", type=int, default=512, metavar="N")
    arguments = parser.parse_args()
    workload = Workload("", arguments.requests, arguments.prompt_tokens, 512, ())
    os.environ |= {emulator.DOES_NOTHING: "1", "EMULATED_MEMORY": str(10**12)}
    counts = emulator.install_cuda()
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.multiple(nvcc, compile_fatbin=lambda *_: NO_CODE, require_nvcc=lambda _: None):
            write_shape(LLAMA_8B, "cuda:sm_90", Path(folder, "model"))
        bundle = open_model(Path(folder, "model"))
        # This driver drops what is copied to it, so the file's hole will do for weights.
        del bundle.weights
        model, steps, before = Model(bundle, cache_for([workload])), [], counts.copies_to_device
        for seconds, events in model.steps(model.requests(workload), time.thread_time):
            if len(events) == workload.requests:
                steps.append((1000 * seconds, counts.copies_to_device - before))
            before = counts.copies_to_device
    times, copies = zip(*steps, strict=True)
    print(f"{len(times)} steps of {workload.requests} requests on {processor_name()}")
    print(f"Milliseconds a step: median {statistics.median(times):.2f}, mean {statistics.mean(times):.2f}")
    print(f"Copies to the device: {statistics.mean(copies):.2f} a step")


if __name__ == "__main__":
    main()
