"""The trainer."""

import signal
import threading
from contextlib import suppress
from functools import partial

from anyio.from_thread import start_blocking_portal

from rollbook.consumers.trainer.link import linked
from rollbook.consumers.trainer.loop import train
from rollbook.daemon import STOP_SIGNALS, Daemon, StoppedError


def run(daemon: Daemon) -> None:
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    with (
        suppress(StoppedError),
        daemon.folder.claim("trainer"),
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(daemon.joined(stop.is_set)) as (queue, reporter),
        linked(queue, portal, daemon.folder, daemon.manifest) as link,
    ):
        train(link, daemon.folder, daemon.manifest, partial(portal.call, reporter.say), stop.is_set)
