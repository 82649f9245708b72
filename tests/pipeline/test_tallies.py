from fractions import Fraction
from itertools import combinations
from math import comb

import pytest

from rollbook.pipeline.tallies import Tally, name_and_step, pass_at_k, source_of
from rollbook.schemas.records import Scoring


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass():
    for samples in range(1, 8):
        for passed in range(samples + 1):
            for k in range(1, samples + 1):
                draws = list(combinations([True] * passed + [False] * (samples - passed), k))
                assert pass_at_k(samples, passed, k) == pytest.approx(sum(map(any, draws)) / len(draws))


def test_pass_at_k_is_unbiased():
    chance, samples, k = 0.3, 10, 4
    weights = [comb(samples, c) * chance**c * (1 - chance) ** (samples - c) for c in range(samples + 1)]
    expected = sum(weight * pass_at_k(samples, c, k) for c, weight in enumerate(weights))
    assert expected == pytest.approx(1 - (1 - chance) ** k)


def test_pass_at_k_is_exact_for_thousands_of_samples():
    assert pass_at_k(4096, 3, 1000) == pytest.approx(float(1 - Fraction(comb(4093, 1000), comb(4096, 1000))))
    assert pass_at_k(4096, 0, 4096) == 0


def test_an_error_is_counted_and_is_neither_a_pass_nor_a_fail():
    tally = Tally("set", 0, 0, 3, Scoring((1, 2, 3, 4), pass_reward=0.5))
    for rewards in ([0.5, 0.0, 0.25, None], [1.0, None, None, None], [None] * 4):
        tally.add(rewards)
    found = tally.result()
    assert (found.samples, found.errors, found.reward) == (12, 8, (0.25 + 1) / 2)
    assert found.pass_at == {1: pytest.approx((1 / 3 + 1) / 2), 2: pytest.approx(2 / 3), 3: 1, 4: None}


@pytest.mark.parametrize("name", ["gsm8k", "aime-24", "eval-1.5", "数学"])
def test_a_source_gives_back_its_set_and_step(name):
    assert name_and_step(source_of(name, 120)) == (name, 120)
