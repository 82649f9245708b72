"""The drill's processes. They are forked with everything imported, so that a kill costs next to no time."""

import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

from rollbook.daemon import Daemon
from rollbook.drill import roles
from rollbook.drill.usage import Life
from rollbook.drill.witness import Witness
from rollbook.infra import logs
from rollbook.infra.processes import last_lines
from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.errors import RollbookError, describe

NAMES = ("coordinator", "producer", "engine", "worker-1", "worker-2", "trainer")


class Crew:
    def __init__(self, folder: RunFolder, seen: Witness) -> None:
        self._folder, self._seen = folder, seen
        self._running: dict[str, tuple[BaseProcess, Life]] = {}
        self.lives: list[Life] = []
        folder.logs.mkdir(parents=True, exist_ok=True)

    def start(self, names: Sequence[str]) -> None:
        for name in names:
            process = multiprocessing.get_context("fork").Process(target=self._live, args=(name,))
            process.start()
            assert process.pid
            self._running[name] = process, Life(name.partition("-")[0], process.pid, time.monotonic())
            self.lives.append(self._running[name][1])

    def kill(self, names: Sequence[str] = NAMES) -> None:
        processes = [self._running.pop(name)[0] for name in names if name in self._running]
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
            process.close()

    def measure(self) -> None:
        for _, life in self._running.values():
            life.measure(time.monotonic())

    def failures(self) -> Iterator[str]:
        for name, (process, _) in self._running.items():
            if process.exitcode is not None:
                yield f"the {name} ended by itself: {logs.last_words(last_lines(self._log(name)))}"

    def _log(self, name: str) -> Path:
        return self._folder.logs / f"{name}.log"

    def _live(self, name: str) -> None:
        os.setsid()  # Ctrl-C is for the drill, which then kills us
        threading.Thread(target=_die_with_parent, daemon=True).start()
        with self._log(name).open("ab") as log:
            os.dup2(log.fileno(), 2)
        logs.configure(name, self._folder.location)
        try:
            roles.run(Daemon(RunFolder(self._folder.location), name), self._seen)
        except Exception as error:
            unexpected = not isinstance(error, RollbookError | OSError)
            logging.getLogger(__name__).critical("%s", describe(error), exc_info=unexpected)
        os._exit(1)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
