"""The trainer: one rank, or the process that starts `train.ranks` of them."""

import os
import signal
import threading
from contextlib import nullcontext, suppress
from functools import partial

from anyio.from_thread import start_blocking_portal

from rollbook.daemon import STOP_SIGNALS, Daemon, StoppedError
from rollbook.roles import trainer_ranks
from rollbook.schemas.config.train import RENDEZVOUS


def run(daemon: Daemon) -> None:
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.set())
    leads = "LOCAL_RANK" not in os.environ or (os.environ.get("RANK", "0") == "0" and RENDEZVOUS not in os.environ)
    with suppress(StoppedError), daemon.folder.claim("trainer") if leads else nullcontext():
        if daemon.config.train.ranks > 1 and "LOCAL_RANK" not in os.environ:
            trainer_ranks.run(daemon, stop)
        else:
            _run_rank(daemon, stop)


def _run_rank(daemon: Daemon, stop: threading.Event) -> None:
    from rollbook.consumers.trainer.link import Connection, linked
    from rollbook.consumers.trainer.loop import train
    from rollbook.consumers.trainer.ranks import joined

    folder, manifest = daemon.folder, daemon.manifest
    with joined(manifest.config.train) as (ranks, device):
        if ranks.rank:
            with linked(None, folder, manifest, ranks) as link:
                train(link, folder, manifest, device)
            return
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(daemon.joined(stop.is_set)) as (queue, reporter),
            linked(Connection(queue, portal), folder, manifest, ranks) as link,
        ):
            train(link, folder, manifest, device, partial(portal.call, reporter.say), stop.is_set)
