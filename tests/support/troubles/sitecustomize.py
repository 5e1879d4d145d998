"""On PYTHONPATH, this slows each replica enough to be caught mid-answer, and lets two seeds do it harm."""

import os
import signal
import sys
import time

KILLS_THE_PROCESS, STOPS_THE_ENGINE = 666, 667

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    from precast.runtime.engine.step import EngineCore

    def step(self, step=EngineCore.step):
        time.sleep(0.02)
        for sequence in self.scheduler.running:
            request = sequence.request
            if len(sequence.tokens) > len(request.prompt) + len(request.generated) + 5:
                if request.seed == KILLS_THE_PROCESS:
                    os.kill(os.getpid(), signal.SIGKILL)
                assert request.seed != STOPS_THE_ENGINE or request.generated
        return step(self)

    EngineCore.step = step
