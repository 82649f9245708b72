"""Checks that a teacher and the model in training share a tokenizer."""

from collections.abc import Sequence
from pathlib import Path

from transformers import AutoConfig

from rollbook.consumers.models import source
from rollbook.consumers.trainer.rows import Row
from rollbook.schemas.errors import InputError, describe

Batches = Sequence[Sequence[Row]]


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


class Speller:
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
