import random

import pytest
from tokenizers import Tokenizer, decoders, models

from rollbook.pipeline.texts import Decoder
from tests.support.models import make_tokenizer


def unigram():
    pieces = ["<unk>", "▁a", "b", "▁", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return tokenizer


@pytest.mark.parametrize(
    "make", [lambda: make_tokenizer().backend_tokenizer, unigram, lambda: Tokenizer(models.WordLevel({"a": 0, "b": 1}))]
)
@pytest.mark.parametrize("special", [False, True])
def test_decoding_gives_what_the_whole_tokenizer_does(make, special):
    tokenizer, rng = make(), random.Random(0)
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.add_tokens(["<think>"])
    decoder = Decoder(tokenizer.to_str().encode())
    for length in range(200):
        ids = [rng.randrange(tokenizer.get_vocab_size() + 3) for _ in range(length)]
        assert decoder.text(ids, special=special) == tokenizer.decode(ids, skip_special_tokens=not special)
