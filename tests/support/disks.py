"""A prompt cache on disk for a core that was built without one."""

from concurrent.futures import Future

from precast.runtime.cache.folder import PageFolder
from precast.runtime.engine.loading import attach_disk


class InlineWorker:
    """In the place of a thread, so that a history replays exactly."""

    def __init__(self, name):
        pass

    def submit(self, job):
        future = Future()
        future.set_result(job())
        return future

    def close(self):
        pass


def with_disk(core, path, limit=10**9):
    executors = [core.executor, *filter(None, [getattr(core.drafter, "_executor", None)])]
    attach_disk(executors, PageFolder(path, limit, b"fake"))
    return core


def page_files(path):
    return sorted(path.glob("*/*.page"))
