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
_REPOST_SECONDS = 3.0


class _Notice(Struct, frozen=True):
    address: Address
    locked_on: str | None  # the host on which a lock shows whether it still runs


def token(folder: RunFolder) -> str:
    """From the environment, or else from the run, where the first process to need it leaves it."""
    if given := os.environ.get(TOKEN):
        if len(given) < _SHORTEST_TOKEN:
            raise InputError(f"{TOKEN} must have at least {_SHORTEST_TOKEN} characters")
        return given
    with suppress(MissingError):
        return bytes(folder.store.get(_TOKEN_FILE)).decode()
    with suppress(FileExistsError):
        folder.store.put(_TOKEN_FILE, [secrets.token_urlsafe(32).encode()], private=True, exclusive=True)
    return token(folder)


@asynccontextmanager
async def offer(
    folder: RunFolder, interface: type, target: object, listener: rpc.Listener, pages: Mapping[str, rpc.Page]
) -> AsyncIterator[Address]:
    instance = secrets.token_hex(8)
    async with rpc.serve(interface, target, [_key(folder, instance), token(folder)], listener, pages) as url:
        yield Address(url, instance)


async def advertise(folder: RunFolder, address: Address, *, exclusive: bool) -> None:
    """Keep the coordinator's address posted until cancelled. One that it replaced may yet wake and overwrite it."""
    notice = _Notice(address, socket.gethostname() if exclusive else None)

    def post() -> None:
        if _notice(folder) != notice:
            folder.store.put(_NOTICE, [msgspec.json.encode(notice)], private=True)

    def withdraw() -> None:
        if _notice(folder) == notice:
            folder.store.delete(_NOTICE)

    with ExitStack() as stack:
        post()
        if exclusive:
            stack.enter_context(folder.claim(COORDINATOR))
        stack.callback(withdraw)
        while True:
            await asyncio.sleep(_REPOST_SECONDS)
            await asyncio.to_thread(post)


def locate(folder: RunFolder) -> rpc.Endpoint:
    with suppress(PermissionError):  # another user may read a run, but not act on it
        notice = _notice(folder)
        if notice and (notice.locked_on != socket.gethostname() or folder.is_claimed(COORDINATOR)):
            return _endpoint(folder, notice.address)
    raise UnavailableError("the coordinator is not running")


def queue(folder: RunFolder, patience: float) -> AbstractAsyncContextManager[Queue]:
    return rpc.connect(Queue, "the coordinator", partial(locate, folder), patience)


async def answers(folder: RunFolder) -> Status | None:
    """What the coordinator says, if there is one and it is not frozen."""
    with suppress(UnavailableError):
        async with queue(folder, patience=0) as remote:
            return await remote.status()
    return None


async def check_unserved(folder: RunFolder) -> None:
    if folder.is_claimed(COORDINATOR) or await answers(folder):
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
async def own_coordinator(folder: RunFolder) -> AsyncIterator[Coordinator]:
    manifest = folder.manifest()
    with folder.log(write=True, manifest=manifest) as log:
        if manifest.topics:
            topics.check_tie(folder, manifest, snapshots.current(folder.store, log))
        async with coordinate(log, folder.store, manifest.config.policy()) as coordinator:
            yield coordinator


def any_queue(folder: RunFolder, config: Config) -> AbstractAsyncContextManager[Queue]:
    """The run's coordinator or, if the run is known to be stopped, one in this process."""
    if _is_posted(folder) or folder.is_claimed("train"):
        return queue(folder, config.queue.reconnect_seconds)
    return own_coordinator(folder)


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
        found = summarise(snapshots.current(folder.store, log), live=live)
    return replace(found, stage="coordinator", waiting_for=waiting_for) if waiting_for else found


def _is_posted(folder: RunFolder) -> bool:
    try:
        return bool(locate(folder))
    except UnavailableError:
        return False


def _notice(folder: RunFolder) -> _Notice | None:
    try:
        return msgspec.json.decode(folder.store.get(_NOTICE), type=_Notice)
    except MissingError:
        return None


def _endpoint(folder: RunFolder, address: Address) -> rpc.Endpoint:
    return rpc.Endpoint(address.url, _key(folder, address.instance))


def _key(folder: RunFolder, instance: str) -> str:
    return hmac.new(token(folder).encode(), os.fsencode(f"{instance} {folder.location}"), "sha256").hexdigest()
