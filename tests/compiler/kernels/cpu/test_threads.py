import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from precast.compiler.codegen.jit import load_kernels
from precast.compiler.kernels.builder import size
from precast.compiler.kernels.cpu.builder import Builder


def count_up():
    builder, count = Builder(), size("count")
    counters = builder.tensor("counters", (count,), "int32")
    with builder.parallel(count) as task:
        (counters + 4 * task).store((counters + 4 * task).load("int32") + 1)
    return {"count_up": builder.finish()}


def test_every_task_runs_once_however_threads_sleep_and_overlap():
    def hammer(threads):
        kernel = load_kernels(count_up(), threads=threads).kernel("count_up")
        return lambda: run(kernel)

    def run(kernel):
        counters, expected = np.zeros(200, np.int32), np.zeros(200, np.int32)
        for turn in range(20_000):
            count = 1 + turn * 7 % 200
            kernel(counters[:count])
            expected[:count] += 1
            if turn % 500 == 0:
                time.sleep(0.001)
        return counters.tolist() == expected.tolist()

    jobs = [hammer(threads) for threads in (2, 3, 9)]
    with ThreadPoolExecutor() as executor:
        assert all(executor.map(lambda job: job(), jobs))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's list of threads")
def test_threads_sleep_when_idle_and_end_with_their_library():
    def threads():
        return {int(task.name) for task in Path("/proc/self/task").iterdir()}

    def eventually(condition):
        return any(condition() or time.sleep(0.01) for _ in range(1000))

    before = threads()
    kernel = load_kernels(count_up(), threads=4).kernel("count_up")
    kernel(np.zeros(64, np.int32))
    workers = threads() - before
    assert len(workers) == 3
    states = [Path(f"/proc/{os.getpid()}/task/{worker}/status") for worker in workers]
    assert eventually(lambda: all("(sleeping)" in state.read_text() for state in states))
    del kernel
    gc.collect()
    assert eventually(lambda: not workers & threads())
