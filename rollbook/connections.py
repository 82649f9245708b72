"""How the processes of a run find each other, and prove that they belong to it.

The coordinator leaves its address among the run's files, and engines give theirs to the coordinator. A caller does
not send the run's token but a key made from it, the run's location and the address. So a stranger who has taken a dead
server's port learns nothing of use, and a copy of a live run cannot act on the original.
"""

import asyncio
import hmac
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rollbook.consumers.engines.engine import Member
from rollbook.consumers.engines.pool import ANSWER_SECONDS, Pool
from rollbook.infra import rpc
from rollbook.infra.store import MissingError
from rollbook.pipeline import snapshots, topics
from rollbook.pipeline.coordinator import Coordinator, coordinate
from rollbook.pipeline.folder import LIVE, RunFolder
from rollbook.pipeline.queue import Queue
from rollbook.pipeline.status import summarise
from rollbook.schemas.config import Config
from rollbook.schemas.errors import FencedError, InputError, UnavailableError
from rollbook.schemas.records import Address, Status

COORDINATOR = "coordinator"
TOKEN = "ROLLBOOK_TOKEN"
_TOKEN_FILE, _NOTICE = f"{LIVE}/token", f"{LIVE}/{COORDINATOR}.json"
_SHORTEST_TOKEN = 16
_QUICK_COMMIT_SECONDS = 0.002
_CHECK_SECONDS, _REPOST_SECONDS = 3.0, 30.0
_STALE_SECONDS = 120.0  # a notice that was not posted again for this long is a dead coordinator's, clocks allowing


class _Notice(Struct, frozen=True):
    address: Address
    locked_on: str | None  # the host on which a lock shows whether it still runs
    posted: float = 0.0


def token(folder: RunFolder, *, create: bool = False) -> str:
    """From the environment, or else from the run, where the first server leaves it."""
    if given := os.environ.get(TOKEN):
        if len(given) < _SHORTEST_TOKEN:
            raise InputError(f"{TOKEN} must have at least {_SHORTEST_TOKEN} characters")
        return given
    with suppress(MissingError):
        return bytes(folder.store.get(_TOKEN_FILE)).decode()
    if not create:
        raise rpc.RefusedError(f"the run's token is not among its files, so it must be given as {TOKEN}")
    with suppress(FileExistsError):
        folder.store.put(_TOKEN_FILE, [secrets.token_urlsafe(32).encode()], private=True, exclusive=True)
    return token(folder)


@asynccontextmanager
async def offer(
    folder: RunFolder, interface: type, target: object, listener: rpc.Listener, pages: Mapping[str, rpc.Page]
) -> AsyncIterator[Address]:
    instance = secrets.token_hex(8)
    async with rpc.serve(
        interface, target, [token(folder, create=True), _key(folder, instance)], listener, pages
    ) as url:
        yield Address(url, instance)


async def advertise(folder: RunFolder, address: Address, *, exclusive: bool) -> None:
    """Keep the coordinator's address posted until cancelled. One that it replaced may yet wake and overwrite it."""
    notice = _Notice(address, socket.gethostname() if exclusive else None)

    def post() -> None:
        found = _notice(folder)
        if not found or found.address != address or time.time() - found.posted > _REPOST_SECONDS:
            folder.store.put(_NOTICE, [msgspec.json.encode(replace(notice, posted=time.time()))], private=True)

    def withdraw() -> None:
        if (found := _notice(folder)) and found.address == address:
            folder.store.delete(_NOTICE)

    with ExitStack() as stack:
        post()
        if exclusive:
            stack.enter_context(folder.claim(COORDINATOR))
        stack.callback(withdraw)
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            await asyncio.to_thread(post)


def locate(folder: RunFolder) -> rpc.Endpoint:
    with suppress(PermissionError):  # another user may read a run, but not act on it
        if notice := _standing_notice(folder):
            return _endpoint(folder, notice.address)
    raise UnavailableError("the coordinator is not running")


def queue(folder: RunFolder, patience: float) -> AbstractAsyncContextManager[Queue]:
    return rpc.connect(Queue, "the coordinator", partial(locate, folder), patience)


async def check_unserved(folder: RunFolder) -> None:
    """A coordinator that is frozen or out of reach may be replaced. One that answers, even with a refusal, may not."""
    served = folder.is_claimed(COORDINATOR)
    try:
        async with queue(folder, patience=0) as remote:
            served = served or bool(await remote.status())
    except UnavailableError as error:
        served = isinstance(error, rpc.RefusedError)
    if served:
        raise FencedError(f"a coordinator is already serving {folder.location}; stop it first")


def engines(folder: RunFolder, queue: Queue) -> Pool:
    addresses: dict[str, Address] = {}

    async def discover() -> list[str]:
        found = {report.role: report.address for report in await queue.engines() if report.address}
        addresses.update(found)
        return list(found)

    def connect(name: str) -> AbstractAsyncContextManager[Member]:
        return rpc.connect(Member, "it", lambda: _endpoint(folder, addresses[name]), ANSWER_SECONDS)

    return Pool(discover, connect)


@asynccontextmanager
async def own_coordinator(folder: RunFolder, *, private: bool = False) -> AsyncIterator[Coordinator]:
    """A `private` one serves no other process."""
    manifest = folder.manifest()
    approve = partial(topics.check_tie, folder, manifest)
    block_seconds = _QUICK_COMMIT_SECONDS if private and not manifest.topics else 0
    with folder.log(write=True, manifest=manifest) as log:
        async with coordinate(
            log, folder.store, manifest.policy(), approve=approve, block_seconds=block_seconds
        ) as coordinator:
            yield coordinator


def any_queue(folder: RunFolder, config: Config) -> AbstractAsyncContextManager[Queue]:
    """The run's coordinator or, if the run is known to be stopped, one in this process."""
    if _is_posted(folder) or folder.is_claimed("train"):
        return queue(folder, config.queue.reconnect_seconds)
    return own_coordinator(folder, private=True)


async def status(folder: RunFolder) -> Status:
    """From the coordinator if it answers, and otherwise from the journal."""
    waiting_for = "the coordinator to start" if folder.is_claimed("train") else None
    if _is_posted(folder):
        try:
            async with queue(folder, patience=0) as remote:
                return await remote.status()
        except UnavailableError as error:
            waiting_for = f"the coordinator, which has crashed, is frozen or is out of reach ({error})"
    with folder.log() as log:
        live = folder.is_claimed("train") or folder.is_claimed(COORDINATOR)
        state = snapshots.current(folder.store, log)
    state.ledger.policy = folder.manifest().policy()  # as the next coordinator will have it
    found = summarise(state, live=live)
    return replace(found, stage="coordinator", waiting_for=waiting_for) if waiting_for else found


def _is_posted(folder: RunFolder) -> bool:
    with suppress(PermissionError):
        return bool(_standing_notice(folder))
    return False


def _standing_notice(folder: RunFolder) -> _Notice | None:
    notice = _notice(folder)
    if notice and notice.locked_on == socket.gethostname():
        return notice if folder.is_claimed(COORDINATOR) else None
    return notice if notice and time.time() - notice.posted < _STALE_SECONDS else None


def _notice(folder: RunFolder) -> _Notice | None:
    try:
        return msgspec.json.decode(folder.store.get(_NOTICE), type=_Notice)
    except MissingError:
        return None


def _endpoint(folder: RunFolder, address: Address) -> rpc.Endpoint:
    return rpc.Endpoint(address.url, _key(folder, address.instance))


def _key(folder: RunFolder, instance: str) -> str:
    return hmac.new(token(folder).encode(), os.fsencode(f"{instance} {folder.location}"), "sha256").hexdigest()
