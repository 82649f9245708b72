"""pyarrow is the judge of the Arrow that is written here, and writes the Arrow that must be read here."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from msgspec import Struct
from msgspec.structs import astuple, replace

from rollbook.schemas import samples
from rollbook.schemas.samples import ENVELOPE, SCHEMA, Group, MaskSpan, Sample, VersionSpan
from tests.support.queues import group, sample

texts, ints, floats = st.text(max_size=4), st.integers(-(2**31), 2**31 - 1), st.floats(allow_nan=False, width=32)
tokens = arrays(np.int32, st.integers(0, 3))
any_samples = st.builds(
    Sample,
    index=ints,
    seed=st.integers(-(2**63), 2**63 - 1),
    tokens=tokens,
    logprobs=arrays(np.float32, st.integers(0, 3), elements=floats),
    versions=st.lists(st.builds(VersionSpan, ints, ints, ints), max_size=2),
    mask=st.lists(st.builds(MaskSpan, st.booleans(), ints), max_size=5),
    finish_reason=st.sampled_from([None, "stop", "length"]),
    reward=st.none() | floats,
    text=texts,
    experts=st.none() | arrays(np.int16, st.tuples(st.integers(0, 3), st.integers(1, 3))),
    error=st.none() | texts,
    rollout=st.none() | ints,
    own_prompt=st.none() | tokens,
    messages=st.none() | texts,
)
any_groups = st.lists(
    st.builds(Group, texts, tokens, st.lists(any_samples, max_size=5), texts, texts, texts, floats), max_size=4
)


def plain(value):
    if isinstance(value, Struct):
        return tuple(map(plain, astuple(value)))
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def by_pyarrow(groups):
    rows = [(task, prompt, *rest, nested) for task, prompt, nested, *rest in plain(groups)]
    return pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct(SCHEMA)))


@settings(max_examples=60)
@given(any_groups, st.integers(0, 3), st.integers(0, 3))
def test_groups_are_laid_out_and_read_as_pyarrow_does_it(groups, start, count):
    ours, theirs = samples.lay_out(groups), by_pyarrow(groups)
    ours.validate(full=True)
    assert ours.equals(theirs)
    wanted = plain(groups[start : start + count])
    assert plain(samples.from_arrow(theirs.slice(min(start, len(groups)), count))) == wanted
    assert plain(samples.decode(ENVELOPE.from_batch(theirs), start, start + count)) == wanted


def test_a_file_has_the_very_bytes_that_pyarrow_writes():
    groups = [group(f"t:{n}") for n in range(3)]
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), SCHEMA) as writer:
        writer.write_batch(by_pyarrow(groups))
    assert b"".join(ENVELOPE.file(samples.encode(groups, finished=True))) == sink.getvalue().to_pybytes()


def test_arrays_of_other_types_and_strides_are_converted_and_come_back_read_only():
    given = replace(sample(), tokens=np.arange(6)[::2], logprobs=np.array([-0.5, -1.0, -2.0], ">f8"))
    [[found]] = [it.samples for it in samples.decode(samples.encode([group(samples=[given])], finished=True))]
    assert (found.tokens.tolist(), found.logprobs.tolist()) == ([0, 2, 4], [-0.5, -1.0, -2.0])
    assert (found.tokens.dtype, found.logprobs.dtype, found.tokens.flags.writeable) == (np.int32, np.float32, False)
