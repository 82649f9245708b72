"""How the processes of a run find each other.

A server writes its address and token to a private file in `live/` and holds a lock on that file. An address that
nobody holds is never called, so neither a crashed run nor a copy of a live one leads to a stranger's port.
"""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import msgspec

from rollbook.consumers.engines.engine import Member
from rollbook.consumers.engines.pool import ANSWER_SECONDS, Pool
from rollbook.infra import locks, rpc
from rollbook.pipeline import snapshots
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.status import summarise
from rollbook.schemas.config import Config
from rollbook.schemas.errors import UnavailableError
from rollbook.schemas.records import Status

COORDINATOR, ENGINES = "coordinator", "engines"


@asynccontextmanager
async def offer(folder: RunFolder, name: str, interface: type, target: object) -> AsyncIterator[None]:
    async with rpc.serve(interface, target) as endpoint:
        folder.store.put(f"{folder.live.name}/{name}.json", [msgspec.json.encode(endpoint)], private=True)
        with locks.lock(folder.live / f"{name}.json", f"another process is serving as this run's {name}"):
            yield


def locate(folder: RunFolder, name: str) -> rpc.Endpoint:
    # Another user may read a run, but not its tokens.
    with suppress(FileNotFoundError, PermissionError), (folder.live / f"{name}.json").open("rb") as file:
        if locks.is_held(file):
            return msgspec.json.decode(file.read(), type=rpc.Endpoint)
    raise UnavailableError(f"the {name} is not running")


def is_up(folder: RunFolder, name: str) -> bool:
    try:
        return bool(locate(folder, name))
    except UnavailableError:
        return False


def queue(folder: RunFolder, patience: float) -> AbstractAsyncContextManager[Queue]:
    return rpc.connect(Queue, "the coordinator", partial(locate, folder, COORDINATOR), patience)


def engine(folder: RunFolder, name: str) -> AbstractAsyncContextManager[Member]:
    return rpc.connect(Member, "it", partial(locate, folder, f"{ENGINES}/{name}"), ANSWER_SECONDS)


def engines(folder: RunFolder) -> Pool:
    def discover() -> list[str]:
        return [path.stem for path in folder.live.glob(f"{ENGINES}/*.json") if is_up(folder, f"{ENGINES}/{path.stem}")]

    return Pool(discover, partial(engine, folder))


@asynccontextmanager
async def any_queue(folder: RunFolder, config: Config) -> AsyncIterator[Queue]:
    """The run's coordinator or, if the run is stopped, one in this process."""
    if is_up(folder, COORDINATOR) or folder.is_supervised():
        async with queue(folder, config.queue.reconnect_seconds) as remote:
            yield remote
    else:
        with folder.log(write=True) as log:
            async with coordinate(log, folder.store, config.policy()) as local:
                yield local


async def status(folder: RunFolder) -> Status:
    """From the coordinator if it answers, and otherwise from the journal."""
    waiting_for = "the coordinator to start" if folder.is_supervised() else None
    if is_up(folder, COORDINATOR):
        try:
            async with queue(folder, patience=0) as remote:
                return await remote.status()
        except UnavailableError:
            waiting_for = "the coordinator, which is running but does not answer"
    with folder.log() as log:
        found = summarise(snapshots.current(folder.store, log), live=bool(waiting_for))
    return msgspec.structs.replace(found, waiting_for=waiting_for or found.waiting_for)
