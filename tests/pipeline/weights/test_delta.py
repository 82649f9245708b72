import tracemalloc

import numpy as np
import pytest
import safetensors
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.pipeline.weights import chunks, container, delta, encoding, tensors, tiles
from rollbook.pipeline.weights.container import Coding, Entry
from rollbook.pipeline.weights.hashing import digest
from rollbook.pipeline.weights.tensors import BITS, Spec, Tensor
from rollbook.schemas.errors import DamagedError, InputError, RollbookError
from tests.pipeline.weights.cases import bits, file, forge, tensor, versions

LARGE = chunks.CHUNK_WORDS + 70_001  # three pieces in two chunks


def round_trip(old, new, **options):
    data, weights = file(old, new, **options), tensors.copy(old)
    assert delta.apply(weights, data, "delta", **options) == digest(new)
    assert bits(weights) == bits(new)
    return data


def refused(old, data, error=RollbookError, match=None, **options):
    weights = tensors.copy(old)
    with pytest.raises(error, match=match):
        delta.apply(weights, data, "delta", **options)
    assert bits(weights) == bits(old)


def codings(data):
    return [entry.coding for entry in container.read(data, "delta").manifest.chunks]


@pytest.fixture(scope="module")
def large():
    return versions({"large": LARGE, "norm": 576, "odd": 20_011})


@pytest.fixture
def small():
    return versions({"a": 3000, "b": 70}, 3)


@st.composite
def bit_patterns(draw, dtype):
    """Two byte strings of one length. Sizes sit at the edges of words, stretches and tiles."""
    count = 4 * draw(st.sampled_from([0, 16, 256, 4096, 8192])) + draw(st.integers(0, 9))
    count -= count % 4 * (BITS[dtype] < 8)
    size, random = count * BITS[dtype] // 8, np.random.default_rng(draw(st.integers(0, 2**32)))

    def fill():
        return np.resize(np.frombuffer(draw(st.binary(min_size=1, max_size=24)), np.uint8), size)

    old = random.integers(0, 256, size, np.uint8) if draw(st.booleans()) else fill()
    other = draw(st.sampled_from([fill(), old + 1, old - 1, old ^ 0x80, random.integers(0, 256, size, np.uint8)]))
    return old, np.where(random.random(size) < draw(st.sampled_from([0, 0.001, 0.02, 0.3, 1])), other, old)


@pytest.mark.parametrize("dtype", BITS)
@settings(max_examples=25)
@given(data=st.data())
def test_any_bit_patterns_of_any_dtype_come_back(dtype, data):
    pairs = data.draw(st.lists(bit_patterns(dtype), min_size=1, max_size=3))
    round_trip(*({str(i): tensor(dtype, pair[side]) for i, pair in enumerate(pairs)} for side in (0, 1)))


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_every_16_bit_pattern_can_step_to_its_neighbours_and_its_negative(dtype):
    old = np.zeros(1 << 20, np.uint16)
    old[::16] = np.arange(1 << 16)
    for step in (1, 0xFFFF, 0x8000):
        new = old.copy()
        new[::16] += np.uint16(step)
        assert codings(round_trip({"w": tensor(dtype, old)}, {"w": tensor(dtype, new)})) == [Coding.SPARSE]


def test_tensors_may_be_added_removed_reshaped_retyped_or_empty():
    values = np.arange(24, dtype=np.uint16)
    old = {name: tensor("BF16", values) for name in ("gone", "reshaped", "retyped", "shorter", "emptied", "same")}
    new = {
        "added": tensor("I64", values),
        "reshaped": tensor("BF16", values + 1, (4, 6)),
        "retyped": tensor("F16", values),
        "shorter": tensor("BF16", values[:5]),
        "emptied": tensor("BF16", values[:0], (3, 0)),
        "scalar": tensor("F32", values[:2], ()),
        "same": old["same"],
    }
    for before, after in (old, new), (new, old), ({}, new), (old, {}), ({}, {}), (new, new):
        round_trip(before, after)


def test_the_file_is_the_same_on_any_number_of_threads(large):
    assert round_trip(*large, threads=1) == round_trip(*large, threads=3)


def test_a_delta_names_both_ends_and_counts_its_changes(large):
    old, new = large
    made = delta.encode(old, new)
    assert delta.ends(file(old, new), "delta") == (made.base, made.result) == (digest(old), digest(new))
    assert made.changed == sum(np.sum(old[key].data.view("u2") != new[key].data.view("u2")) for key in old)


def test_a_delta_is_a_safetensors_file(small):
    assert {name for name, _ in safetensors.deserialize(bytes(file(*small[:2])))} == {"codes", "manifest", "xxh3"}


@pytest.mark.parametrize(("dtype", "least"), [("BF16", 2.8), ("F16", 2.0), ("F32", 1.2)])
def test_an_optimiser_step_is_far_smaller_than_its_xor(dtype, least):
    old, new = versions({"w": 1 << 20}, dtype=dtype)
    assert len(zstandard.compress(old["w"].data ^ new["w"].data, 1)) > least * len(round_trip(old, new))


@pytest.mark.parametrize("after", ["random", "zeros", "one step up"])
def test_a_dense_change_is_no_larger_than_zstd_of_the_tensor(after):
    random = np.random.default_rng(0)
    noise, ones = random.integers(0, 1 << 16, (2, 1 << 18), np.uint16), np.full(1 << 18, 0x3F80, np.uint16)
    old, new = {"random": noise, "zeros": (noise[0], ones * 0), "one step up": (ones, ones + 1)}[after]
    data = round_trip({"w": tensor("BF16", old)}, {"w": tensor("BF16", new)})
    assert sum(map(len, container.read(data, "delta").codes)) <= len(zstandard.compress(new, 1))


def test_a_large_tied_tensor_is_sent_once(large):
    old, new = ({**side, "tied": side["large"]} for side in large)
    assert len(round_trip(old, new)) < len(file(*large)) + 100


@pytest.mark.parametrize("stays_tied", [True, False])
def test_tensors_that_share_memory_are_each_changed_once(small, stays_tied):
    first, second, third = (version["a"] for version in small)
    new = {"embedding": second, "head": second if stays_tied else third}
    weights = dict.fromkeys(new, tensors.copy(small[0])["a"])
    delta.apply(weights, file(dict.fromkeys(new, first), new), "delta")
    assert bits(weights) == bits(new)


def test_writable_arrays_are_patched_in_place_and_others_are_replaced(small):
    weights = tensors.copy(small[0])
    writable, frozen = weights["a"].data, weights["b"].data
    frozen.flags.writeable = False
    delta.apply(weights, file(*small[:2]), "delta")
    assert bits(weights) == bits(small[1])
    assert weights["a"].data is writable
    assert np.array_equal(frozen, small[0]["b"].data)


def test_unaligned_tensors_work(small):
    def shifted(version):
        return {key: Tensor(t.dtype, t.shape, np.append(t.data[:1], t.data)[1:]) for key, t in version.items()}

    weights = shifted(small[0])
    delta.apply(weights, file(weights, shifted(small[1])), "delta")
    assert bits(weights) == bits(small[1])


@pytest.mark.parametrize("data", [np.zeros(6, np.uint8), np.zeros(16, np.uint8)[::2], np.zeros(8, np.uint16)])
def test_an_array_that_does_not_fit_its_shape_is_refused(data):
    with pytest.raises(InputError, match="tensor w is not a flat array"):
        delta.encode({"w": tensor("BF16", np.zeros(4, np.uint16))}, {"w": Tensor("BF16", (4,), data)})


def test_a_wrong_base_is_refused(small):
    data = file(*small[:2])
    refused(small[2], data, InputError, "applies to the weights with hash")
    refused(small[1], data, InputError, "already been applied")


@pytest.mark.parametrize("undo_bytes", [delta.UNDO_BYTES, 0])
def test_a_base_that_is_not_what_its_holder_says_is_left_as_it_was(large, monkeypatch, undo_bytes):
    monkeypatch.setattr(delta, "UNDO_BYTES", undo_bytes)
    old = {**large[0], "dense": tensor("I32", np.arange(500, dtype=np.int32))}
    new = {**large[1], "dense": tensor("I32", np.zeros(500, np.int32)), "added": large[0]["norm"]}
    data, rotted = round_trip(old, new), tensors.copy(old)
    rotted["large"].data[1001] ^= 0x04
    refused(rotted, data, DamagedError, "does not give the weights", base=digest(old))


def test_a_bad_last_chunk_undoes_the_earlier_ones(large):
    data = file(*large)
    *good, last = container.read(data, "delta").codes
    refused(large[0], forge(data, codes=[*good, bytes(len(last))]), DamagedError, "cannot be decoded", threads=1)


def test_every_truncation_and_every_flipped_bit_is_refused(small):
    data, weights = file(*small[:2]), tensors.copy(small[0])
    flips = (np.frombuffer(data, np.uint8) ^ np.packbits(row) for row in np.eye(8 * len(data), dtype=bool))
    for damaged in [*(data[:end] for end in range(len(data))), *(flip.data for flip in flips)]:
        with pytest.raises(RollbookError):
            delta.apply(weights, damaged, "delta")
    assert bits(weights) == bits(small[0])


def test_a_later_format_says_to_upgrade(small, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(container, "VERSION", "2")
        data = file(*small[:2])
    refused(small[0], data, InputError, "upgrade")


def test_a_hostile_delta_causes_no_huge_allocation(small):
    data, zeros = file(*small[:2]), zstandard.compress(bytes(1 << 22))
    contents, bomb = container.read(data, "delta"), zstandard.compress(bytes(1 << 27))
    [code], [entry] = contents.codes, contents.manifest.chunks
    gigabyte = {"declared": [Spec("U8", "x", (1 << 30,))], "codes": [code, *[zeros] * 256]}
    forgeries = [
        forge(data, declared=[Spec("U8", "x", (1 << 60, 1 << 60))]),
        forge(data, chunks=[Entry(Coding.SPARSE, 1 << 40, len(code))]),
        forge(data, chunks=[Entry(Coding.WHOLE, 1, len(bomb))], codes=[bomb]),
        forge(data, chunks=[entry, *[Entry(Coding.WHOLE, 1, len(zeros))] * 256], **gigabyte),
    ]
    round_trip(*small[:2])
    tracemalloc.start()
    for forged in forgeries:
        refused(small[0], forged, DamagedError, threads=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 << 20


def test_a_delta_too_large_for_memory_is_the_same_file(large, monkeypatch, tmp_path):
    held = file(*large)
    monkeypatch.setattr(encoding, "MEMORY_BYTES", 2000)
    made = delta.encode(*large, scratch=tmp_path)
    assert b"".join(made.parts) == held
    assert sum(len(part) for part in made.parts if isinstance(part, bytes)) < 3000 < made.size
    assert not list(tmp_path.iterdir())


def test_18000_tiny_tensors_cost_what_20_large_ones_do(monkeypatch):
    calls = []
    for name in ("find_changes", "make_changes"):
        kernel = getattr(tiles, name)
        monkeypatch.setattr(tiles, name, lambda *arguments, kernel=kernel: calls.append(1) or kernel(*arguments))
    pair = versions({"all": 18_000 * 256})

    def cost(count):
        calls.clear()
        split = [np.split(side["all"].data, count) for side in pair]
        data = round_trip(*({f"layer.{i:05}": tensor("BF16", part) for i, part in enumerate(side)} for side in split))
        return len(calls), len(data)

    (few_calls, few_bytes), (many_calls, many_bytes) = cost(20), cost(18_000)
    assert many_calls == few_calls == 4
    assert many_bytes < 1.01 * few_bytes
