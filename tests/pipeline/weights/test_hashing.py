import numpy as np
import pytest

from rollbook.pipeline.weights import delta
from rollbook.pipeline.weights.hashing import digest
from tests.pipeline.weights.cases import tensor

VALUES = np.arange(600, dtype=np.uint16)
WEIGHTS = {"a": tensor("BF16", VALUES), "b": tensor("BF16", VALUES[::-1])}


def test_the_order_of_tensors_does_not_matter():
    assert digest(dict(reversed(WEIGHTS.items()))) == digest(WEIGHTS)


@pytest.mark.parametrize(
    "other",
    [
        {"a": WEIGHTS["b"], "b": WEIGHTS["a"]},
        {"a": WEIGHTS["a"], "c": WEIGHTS["b"]},
        {**WEIGHTS, "a": tensor("F16", VALUES)},
        {**WEIGHTS, "a": tensor("BF16", VALUES, (20, 30))},
        {**WEIGHTS, "a": tensor("BF16", VALUES | 1)},
        {**WEIGHTS, "empty": tensor("BF16", VALUES[:0])},
    ],
)
def test_names_dtypes_shapes_and_bytes_all_matter(other):
    assert digest(other) != digest(WEIGHTS)


def test_kernels_hash_as_the_library_does_at_every_length():
    data = np.random.default_rng(0).integers(0, 256, 40_000, np.uint8)
    weights = {str(size): tensor("U8", data[:size]) for size in [*range(2200), *range(16_380, 16_390), 40_000]}
    assert delta.encode(weights, weights).result == digest(weights)
