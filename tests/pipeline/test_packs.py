import math

import numpy as np
import pyarrow as pa
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rollbook.infra.store import names
from rollbook.pipeline import packs
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.samples import MaskSpan, VersionSpan, from_arrow, to_arrow
from tests.support.queues import group, sample

token_lists = st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=6)


def plain(groups):
    return [
        (
            g.task,
            g.prompt_tokens.tolist(),
            s.index,
            s.tokens.tolist(),
            s.logprobs.tolist(),
            s.versions,
            s.mask,
            s.reward,
        )
        for g in groups
        for s in g.samples
    ]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.text(), token_lists, st.lists(token_lists, min_size=1, max_size=3)), min_size=1, max_size=4)
)
def test_groups_come_back_from_arrow_as_they_were(shapes):
    groups = [group(task, prompt, [sample(i, t, 0.1 * i) for i, t in enumerate(rows)]) for task, prompt, rows in shapes]
    batch = to_arrow(groups, finished=True)
    assert plain(from_arrow(batch)) == plain(groups)
    assert plain(from_arrow(batch.slice(1))) == plain(groups[1:])


def test_groups_are_read_across_packs_in_the_order_asked_for(store):
    groups = [group(f"t:{n}", (n,)) for n in range(6)]
    refs = packs.write(store, groups[:4]) + packs.write(store, groups[4:])
    order = [5, 0, 1, 3, 4, 2]
    assert plain(packs.read(store, [refs[n] for n in order])) == plain([groups[n] for n in order])


def test_a_pack_is_plain_arrow_with_its_format_version(store):
    [ref] = packs.write(store, [group()])
    table = pa.ipc.open_file(store.root / ref.pack).read_all()
    assert table.schema.metadata == {b"rollbook.samples": b"1"}
    assert table["samples"][0][0]["tokens"].as_py() == [5, 6, 7]


def test_a_changed_pack_or_a_wrong_row_is_never_read(store):
    [ref] = packs.write(store, [group()])
    for wrong in (replace(ref, row=1), replace(ref, task="other")):
        with pytest.raises(DamagedError, match="does not hold task"):
            packs.read(store, [wrong])
    data = bytearray(store.get(ref.pack))
    data[len(data) // 2] ^= 1
    store.put(ref.pack, [data])
    with pytest.raises(DamagedError, match="does not match its hash"):
        packs.read(store, [ref])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (sample(logprobs=[-1.0]), "3 tokens and 1 logprobs"),
        (sample(logprobs=[-1.0, math.nan, -1.0]), "not finite"),
        (sample(tokens=(-1,)), "negative token"),
        (replace(sample(), tokens=np.ones((3, 2), np.int32)), "holds a wrong value"),
        (replace(sample(), tokens=np.full(3, 0.5)), "not whole numbers"),
        (replace(sample(), seed=2**63), "holds a wrong value"),
        (sample(reward=math.nan), "reward nan"),
        (sample(reward=None), "reward None"),
        (sample(finish_reason=None), "not finished"),
        (sample(index=3), "stands at place 0"),
        (sample(mask=[MaskSpan(True, 2)]), "do not cover"),
        (replace(sample(), versions=[VersionSpan(0, 0, 4)]), "do not cover"),
    ],
)
def test_a_malformed_sample_is_not_written(store, bad, message):
    with pytest.raises(InputError, match=message):
        packs.write(store, [group(samples=[bad])])
    assert not names(store, "packs")


def test_a_file_that_is_no_pack_is_named(store):
    store.put("packs/other", [b"text"])
    with pytest.raises(DamagedError, match="packs/other is not a pack"):
        packs.load(store, "packs/other", xxhash.xxh3_128_hexdigest(b"text"))
