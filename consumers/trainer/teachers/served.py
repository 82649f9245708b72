"""A teacher behind an SGLang server."""

import asyncio
import os
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import torch
from msgspec import Struct

from rollbook.consumers.engines.sglang import client
from rollbook.consumers.trainer.rows import Row
from rollbook.consumers.trainer.teachers.vocabulary import Batches, Vocabulary
from rollbook.infra.patience import patiently
from rollbook.schemas.config import Config
from rollbook.schemas.errors import InputError, UnavailableError

_REQUESTS = 32  # in flight from each rank
T = TypeVar("T")


class _Meta(Struct):
    input_token_logprobs: list[tuple[float | None, int, Any]] = []


class _Reply(Struct):
    meta_info: _Meta


class _Texts(Struct):
    text: list[str]


class Served:
    """Implements `Teacher` with an SGLang server, which is asked for the logprobs of its input and for no new token."""

    def __init__(self, url: str, vocabulary: Vocabulary, config: Config, device: torch.device) -> None:
        self._address, self._vocabulary = client.Address(url, os.environ.get(client.API_KEY), None), vocabulary
        self._config, self._device = config.rollout, device

    def score(self, batches: Batches, temperature: float) -> list[torch.Tensor]:
        check_temperature(self._vocabulary.key, temperature)
        rows = [row for batch in batches for row in batch]
        found: dict[int, list[float]] = {}  # it outlasts an outage
        patiently(lambda: asyncio.run(self._fill(rows, found)), self._config.outage_seconds)
        scores = (found[index] for index in range(len(rows)))
        return [torch.tensor([it for _ in batch for it in next(scores)], device=self._device) for batch in batches]

    async def _fill(self, rows: Sequence[Row], found: dict[int, list[float]]) -> None:
        missing = iter([index for index in range(len(rows)) if index not in found])

        async def work() -> None:
            for index in missing:
                found[index] = await self._score(server, rows[index])

        async with client.connect(self._address) as server:
            await server.get("model_info")  # if the key is wrong, this says which one to set
            if ids := self._vocabulary.unseen([rows]):  # an id that it lacks would kill it in /generate
                body = {"tokens": [[id] for id in ids], "skip_special_tokens": False}
                self._vocabulary.compare(ids, (await self._ask(server, "detokenize", body, _Texts)).text)
            for outcome in await asyncio.gather(*(work() for _ in range(_REQUESTS)), return_exceptions=True):
                if outcome:
                    raise outcome

    async def _score(self, server: client.Client, row: Row) -> list[float]:
        tokens = row.sample.tokens.tolist()
        body = {
            "input_ids": [*row.prompt, *tokens],
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": len(row.prompt) - 1,  # the first position asked for comes with no logprob
        }
        entries = (await self._ask(server, "generate", body, _Reply)).meta_info.input_token_logprobs[-len(tokens) :]
        logprobs = [logprob for logprob, _, _ in entries if logprob is not None]
        if len(logprobs) != len(tokens) or [token for _, token, _ in entries] != tokens:
            raise UnavailableError(f"{server.url} did not give a logprob for each token")
        return logprobs

    async def _ask(self, server: client.Client, path: str, body: dict[str, Any], kind: type[T]) -> T:
        try:
            return msgspec.json.decode(await server.command(path, body, self._config.timeout_seconds), type=kind)
        except (InputError, client.RefusedError, msgspec.DecodeError) as error:
            passing = isinstance(error, client.RefusedError) and not re.search(r"answered 40[04]", str(error))
            raise (UnavailableError if passing else InputError)(f"config key {self._vocabulary.key}: {error}") from None


def check_temperature(key: str, temperature: float) -> None:
    if temperature not in (0, 1):
        raise InputError(
            f"config key {key}: SGLang scores its input at temperature 1, and rollout.temperature is {temperature:g}; "
            "set that to 1, or give a model in place of the URL"
        )
