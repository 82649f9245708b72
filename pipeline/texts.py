"""A run's token ids as text, by the tokenizers library alone, which loads in a fraction of transformers' time."""

from contextlib import suppress
from functools import lru_cache

import pyarrow as pa
import xxhash
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollbook.infra.store import MissingError, Store
from rollbook.schemas.errors import DamagedError

FILE = "model/tokenizer.json"


class Decoder:
    def __init__(self, data: bytes) -> None:
        self.hash = xxhash.xxh3_128_hexdigest(data)
        self._tokenizer = Tokenizer.from_buffer(data)

    def texts(self, tokens: list[list[int]], *, special: bool = False) -> list[str]:
        return list(self._tokenizer.decode_batch(tokens, skip_special_tokens=not special))

    def column(self, tokens: pa.ChunkedArray) -> pa.Array:
        return pa.array(self.texts(tokens.to_pylist()), pa.large_string())

    def pieces(self, tokens: list[int]) -> list[str]:
        """What each token adds to the text. One that ends inside a character adds nothing."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._tokenizer, token) or "" for token in tokens]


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
