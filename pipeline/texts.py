"""A run's token ids as text, without transformers, which takes seconds to load."""

from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash
from msgspec import Struct
from numpy.typing import ArrayLike
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollbook.infra.store import MissingError, Store
from rollbook.pipeline.folder import MODEL
from rollbook.schemas.errors import DamagedError

FILE = f"{MODEL}/tokenizer.json"


class _Added(Struct):
    id: int
    content: str
    special: bool = False


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _File(Struct):
    model: _Model
    decoder: Any = None
    added_tokens: list[_Added] = []


class Decoder:
    """Decoding needs only the vocabulary, which loads ten times as fast as a whole tokenizer."""

    def __init__(self, data: bytes) -> None:
        self.hash, self._data = xxhash.xxh3_128_hexdigest(data), data
        file = msgspec.json.decode(data, type=_File)
        vocab, added = file.model.vocab, file.added_tokens
        known = vocab if isinstance(vocab, dict) else {piece: id for id, (piece, _) in enumerate(vocab)}
        ids = np.array([*known.values(), *(token.id for token in added)])
        self._pieces = np.empty(ids.max() + 2, object)  # the last stands for every id beyond
        self._pieces[ids] = [*known, *(token.content for token in added)]
        self._known = np.zeros(len(self._pieces), bool)
        self._known[ids] = True
        self._plain = self._known.copy()
        self._plain[[token.id for token in added if token.special]] = False
        bare = {"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}, "decoder": file.decoder}
        joiner = Tokenizer.from_buffer(msgspec.json.encode(bare)).decoder
        self._join = joiner.decode if joiner else " ".join

    def text(self, tokens: ArrayLike, *, special: bool = False) -> str:
        ids = np.asarray(tokens, np.int64).clip(-1, len(self._pieces) - 1)
        return str(self._join(self._pieces[ids[(self._known if special else self._plain)[ids]]].tolist()))

    def column(self, tokens: pa.ChunkedArray) -> pa.Array:
        return pa.array([self.text(row.values.to_numpy()) for row in tokens], pa.large_string())

    def pieces(self, tokens: list[int]) -> list[str]:
        """What each token adds to the text. One that ends inside a character adds nothing."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._whole, token) or "" for token in tokens]

    @cached_property
    def _whole(self) -> Tokenizer:
        return Tokenizer.from_buffer(self._data)


def decoder(store: Store) -> Decoder | None:
    with suppress(MissingError):
        return _load(bytes(store.get(FILE)))
    return None


def decoder_with_hash(store: Store, hash: str) -> Decoder:
    data = store.get(FILE)
    if xxhash.xxh3_128_hexdigest(data) != hash:
        raise DamagedError(f"{FILE} does not match its hash")
    return _load(bytes(data))


@lru_cache(2)
def _load(data: bytes) -> Decoder:
    return Decoder(data)
