"""Fixed models that give their logprobs of sampled tokens: a teacher, or the reference of a KL term."""

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec
import torch
from msgspec import Struct
from transformers import AutoConfig

from rollbook.consumers.engines.sglang import client
from rollbook.consumers.models import forward, loading, sharding, source
from rollbook.consumers.models.conversion import from_torch
from rollbook.consumers.trainer.rows import Row
from rollbook.infra.patience import patiently
from rollbook.pipeline.weights.tensors import Weights
from rollbook.schemas.config import Config
from rollbook.schemas.config.values import Precision
from rollbook.schemas.errors import InputError, UnavailableError, describe

_REQUESTS = 32  # in flight from each rank
Batches = Sequence[Sequence[Row]]
T = TypeVar("T")


class Teacher(Protocol):
    def score(self, batches: Batches, temperature: float) -> list[torch.Tensor]:
        """For each micro-batch, the logprob of every response token."""


def load(key: str, name: str, config: Config, student: Path, device: torch.device, *, sharded: bool) -> Teacher:
    """`name`, the value of config key `key`, is a model or an SGLang server's URL."""
    vocabulary = Vocabulary(key, student)
    if is_url(name):
        return Served(name.rstrip("/"), vocabulary, config, device)
    folder = source.locate(name, key)
    weights = {own: from_torch(tensor) for own, tensor in loading.read_source(folder, "auto", key).items()}
    return Local(folder, weights, config.train.precision, device, sharded=sharded, vocabulary=vocabulary)


def is_url(name: str) -> bool:
    return "://" in name


def check(config: Config, student: Path) -> None:
    """What can be known of the teachers without their weights, and without their servers being up."""
    for key, name in config.train.teachers().items():
        if is_url(name):
            _check_temperature(key, config.rollout.temperature)
            continue
        vocabulary = Vocabulary(key, student)
        ids = vocabulary.tokenizer.encode("The 12 quick foxes, in 2 lines:\nA = b + c.", add_special_tokens=False)
        vocabulary.compare(ids, _Speller(key, source.locate(name, key))(ids))


class Vocabulary:
    """Makes sure that every token id that a teacher is shown means to it what it means to the model in training."""

    def __init__(self, key: str, student: Path) -> None:
        self.key, self.tokenizer = key, source.load_tokenizer(student)
        self._agreed: set[int] = set()

    def unseen(self, batches: Batches) -> list[int]:
        ids: set[int] = set()
        for row in (row for batch in batches for row in batch):
            ids.update(row.prompt, row.sample.tokens.tolist())
        return sorted(ids - self._agreed)

    def compare(self, ids: list[int], theirs: Sequence[object]) -> None:
        for id, their in zip(ids, theirs, strict=True):
            if (own := self.tokenizer.decode([id])) and own != their:  # an embedding has spare rows with no text
                raise InputError(
                    f"config key {self.key}: it has another tokenizer than the model: token {id} is {own!r} in the "
                    f"model and {their!r} there"
                )
        self._agreed.update(ids)


class _Speller:
    def __init__(self, key: str, folder: Path) -> None:
        try:
            self._size = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config().vocab_size
            self._key, self._tokenizer = key, source.load_tokenizer(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"config key {key}: {folder} cannot be loaded: {describe(error)}") from None

    def __call__(self, ids: list[int]) -> list[object]:
        if max(ids, default=0) >= self._size:
            raise InputError(f"config key {self._key}: its vocabulary of {self._size} has no token {max(ids)}")
        return [self._tokenizer.decode([id]) for id in ids]


class Local:
    """Implements `Teacher` on the trainer's own devices."""

    def __init__(
        self,
        folder: Path,
        weights: Weights,
        precision: Precision,
        device: torch.device,
        *,
        sharded: bool,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        dtype = loading.compute_dtype(precision, device, weights)
        self._model, self._padded = sharding.place(folder, weights, dtype, device, sharded=sharded, trained=False)
        self._check = vocabulary and (vocabulary, _Speller(vocabulary.key, folder))

    @torch.no_grad()
    def score(self, batches: Batches, temperature: float) -> list[torch.Tensor]:
        if self._check:
            vocabulary, spell = self._check
            vocabulary.compare(ids := vocabulary.unseen(batches), spell(ids))
        return [score_rows(self._model, batch, temperature, padded=self._padded) for batch in batches]


def score_rows(model: Any, rows: Sequence[Row], temperature: float, *, padded: bool) -> torch.Tensor:
    prompts, responses = [row.prompt for row in rows], [row.sample.tokens.tolist() for row in rows]
    return forward.score(model, prompts, responses, temperature, padded=padded)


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
        _check_temperature(self._vocabulary.key, temperature)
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


def _check_temperature(key: str, temperature: float) -> None:
    if temperature not in (0, 1):
        raise InputError(
            f"config key {key}: SGLang scores its input at temperature 1, and rollout.temperature is {temperature:g}; "
            "set that to 1, or give a model in place of the URL"
        )
