"""Tells an SGLang server that is well from one that is loading, paused, hung, restarted or dead.

Its own `/health` generates a token and hangs while it is paused, so that is not polled.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import msgspec

from rollbook.consumers.engines.sglang.client import Client, RefusedError
from rollbook.consumers.engines.sglang.gateway import Gateway
from rollbook.consumers.engines.sglang.launcher import Launched
from rollbook.schemas.config.engines import SglangConfig
from rollbook.schemas.errors import InputError, UnavailableError

POLL_SECONDS = 0.5
PAUSED = "someone else has paused it"
_FREE_TO_DIFFER = ("_id", "dropout", "initializer_range", "use_cache", "max_position_embeddings")


class HungError(UnavailableError):
    pass


async def watch(client: Client, gateway: Gateway, config: SglangConfig, changed: Callable[[], None]) -> NoReturn:
    """Raise once the server needs admitting again. A paused one is left alone for a while, out of service."""
    paused_at = None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        if gateway.updating:  # an update has its own deadlines
            gateway.reassure()
        elif await is_ready(client, config.hang_seconds):
            if gateway.silence > config.hang_seconds:
                raise HungError(f"{client.url} has had requests and made no token for {config.hang_seconds:g} s")
            if gateway.broken or paused_at:  # whoever paused it may have changed it
                raise UnavailableError(gateway.broken or "it was paused")
            await _check_label(client, gateway)
        else:
            paused_at = paused_at or time.monotonic()
            gateway.suspend(PAUSED)
            changed()
            if time.monotonic() - paused_at > config.hang_seconds:
                raise UnavailableError(f"it has been paused for {config.hang_seconds:g} s")


async def until_ready(client: Client, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(UnavailableError):
            if await is_ready(client, seconds):
                return
        await asyncio.sleep(POLL_SECONDS / 5)
    raise UnavailableError(f"it was not ready within the {seconds:g} s of sglang.load_seconds")


async def until_exit(server: Launched) -> NoReturn:
    while (code := server.child.exit_code()) is None:
        await asyncio.sleep(POLL_SECONDS / 5)
    raise UnavailableError(f"it ended with code {code}: {server.last_words()}")


async def revive(client: Client) -> None:
    """A server that failed someone's health call while paused says that it is not ready until one succeeds."""
    if not await is_ready(client, 30):
        await client.get("health_generate")


async def check_model(client: Client, mirror: Path) -> None:
    """SGLang would load our weights into another model, without a word, wherever names and shapes fit."""
    info = await client.get("model_info")
    ours, theirs = _config(str(mirror)), _config(info.get("tokenizer_path") or "")
    theirs["model_type"] = info.get("model_type")
    for key in sorted(ours.keys() & theirs.keys()):
        decisive = key == "model_type" or (isinstance(ours[key], int | float) and not key.endswith(_FREE_TO_DIFFER))
        if decisive and ours[key] != theirs[key]:
            raise InputError(f"{client.url} runs another model: its {key} is {theirs[key]}, not {ours[key]}")


def _config(model: str) -> dict[str, Any]:
    """Empty if the model is neither a folder on this host nor in its Hugging Face cache."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        local = Path(model).is_absolute()
        path = f"{model}/config.json" if local else huggingface_hub.try_to_load_from_cache(model, "config.json")
        return msgspec.json.decode(Path(str(path)).read_bytes(), type=dict[str, Any])
    return {}


async def is_ready(client: Client, seconds: float) -> bool:
    try:
        await client.get("ready", seconds)
    except RefusedError:
        return False
    return True


async def _check_label(client: Client, gateway: Gateway) -> None:
    version = gateway.version
    assert version
    try:
        await client.expect(version)
    except RefusedError:
        if version == gateway.version and not gateway.updating:
            raise
