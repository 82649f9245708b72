"""Applies a delta to copies of a mirror, in processes that get SIGKILL after 1, 2, 3... of the mirror's own steps.

    python -m tests.pipeline.weights.killed_mirror MIRROR DELTA COPIES

A step is a line of the mirror or of the file store. It stops with the first copy that finishes.
"""

import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from rollbook.infra import store
from rollbook.pipeline.weights import mirror


def apply(folder, data, steps):
    left = itertools.count(steps, -1)

    def trace(frame, event, _):
        if event == "line" and next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename in (mirror.__file__, store.__file__) else None

    with mirror.Mirror(folder, threads=1) as held:
        threading.settrace(trace if steps >= 0 else None)
        sys.settrace(trace if steps >= 0 else None)
        held.apply(data, "delta")


if __name__ == "__main__":
    source, delta, copies = map(Path, sys.argv[1:])
    data = store.map_file(delta)
    apply(shutil.copytree(source, copies / "whole"), data, -1)  # the children inherit its loaded kernels
    for steps in itertools.count():
        folder = shutil.copytree(source, copies / str(steps))
        if not (child := os.fork()):
            apply(folder, data, steps)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
