"""Groups of samples, and their form in Arrow: a row for each group, so that its prompt is stored once."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from rollbook.schemas.errors import InputError
from rollbook.schemas.records import FinishReason

FORMAT = "1"
FORMAT_KEY = b"rollbook.samples"


class VersionSpan(Struct, frozen=True, gc=False):
    version: int
    step: int
    length: int


class MaskSpan(Struct, frozen=True, gc=False):
    trained: bool
    length: int


class Sample(Struct, frozen=True, eq=False, gc=False):
    index: int
    seed: int
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: Sequence[VersionSpan]
    mask: Sequence[MaskSpan]
    finish_reason: FinishReason | None = None  # None while it is unfinished
    reward: float | None = None
    text: str = ""
    experts: NDArray[np.int16] | None = None  # a row for each position, from the prompt's first
    error: str | None = None  # why it has no reward; it is then kept, and not trained on
    details: str = "{}"  # JSON: the parts of its reward, and whatever else the reward returned
    rollout: int | None = None  # of an episode: its place in the group. Its samples are neighbours, with one reward
    own_prompt: NDArray[np.int32] | None = None  # what it was given in place of its group's prompt
    messages: str | None = None  # JSON: the conversation up to its last turn
    episode: str | None = None  # JSON: a `Summary`

    def loss_mask(self) -> NDArray[np.bool_]:
        return np.repeat(np.array([span.trained for span in self.mask], bool), [span.length for span in self.mask])


class Group(Struct, frozen=True, eq=False):
    task: str
    prompt_tokens: NDArray[np.int32]
    samples: Sequence[Sample]
    prompt: str = "null"  # JSON text, as are the next two
    label: str = "null"
    metadata: str = "{}"
    generate_seconds: float = 0.0  # under its last lease
    reward_seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples)

    def rollouts(self) -> list[list[Sample]]:
        """The samples that count as one. Rewards judge the last of each."""
        runs = groupby(self.samples, lambda it: it.index if it.rollout is None else it.rollout)
        return [list(samples) for _, samples in runs]

    def prompt_of(self, sample: Sample) -> NDArray[np.int32]:
        return self.prompt_tokens if sample.own_prompt is None else sample.own_prompt

    @property
    def since(self) -> int:
        """The step of the weights that sampled the oldest token."""
        return min((span.step for sample in self.samples for span in sample.versions), default=0)


_VERSION_SPAN = pa.struct([("version", pa.int32()), ("step", pa.int32()), ("length", pa.int32())])
_MASK_SPAN = pa.struct([("trained", pa.bool_()), ("length", pa.int32())])
_SAMPLE = pa.struct(
    [
        ("sample_index", pa.int32()),
        ("seed", pa.int64()),
        ("tokens", pa.large_list(pa.int32())),
        ("logprobs", pa.large_list(pa.float32())),
        ("version_spans", pa.large_list(_VERSION_SPAN)),
        ("mask_spans", pa.large_list(_MASK_SPAN)),
        ("finish_reason", pa.large_string()),
        ("reward", pa.float64()),
        ("text", pa.large_string()),
        ("routed_experts", pa.large_list(pa.large_list(pa.int16()))),
        ("error", pa.large_string()),
        ("details", pa.large_string()),
        ("rollout", pa.int32()),
        ("own_prompt", pa.large_list(pa.int32())),
        ("messages", pa.large_string()),
        ("episode", pa.large_string()),
    ]
)
SCHEMA = pa.schema(
    [
        ("task_id", pa.large_string()),
        ("prompt_tokens", pa.large_list(pa.int32())),
        ("prompt", pa.large_string()),
        ("label", pa.large_string()),
        ("metadata", pa.large_string()),
        ("generate_seconds", pa.float32()),
        ("reward_seconds", pa.float32()),
        ("samples", pa.large_list(_SAMPLE)),
    ],
    metadata={FORMAT_KEY: FORMAT},
)
_ROW = pa.struct(SCHEMA)
_VERSIONS, _MASK, _EXPERTS = map(_SAMPLE.get_field_index, ("version_spans", "mask_spans", "routed_experts"))


def to_arrow(groups: Sequence[Group], *, finished: bool) -> pa.RecordBatch:
    """Check the groups and lay them out in columns."""
    for group in groups:
        if fault := _fault(group, finished):
            raise InputError(f"task {group.task} cannot be stored: {fault}")
    try:
        rows = lay_out(groups)
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise InputError(f"a group cannot be stored, as it holds a wrong value: {error}") from None
    stored = rows.column("samples").values
    if not _sound(stored.field("tokens").values.to_numpy(), stored.field("logprobs").values.to_numpy()):
        task = next(g.task for g in groups for s in g.samples if not _sound(s.tokens, np.float32(s.logprobs)))
        raise InputError(f"task {task} cannot be stored: it has a negative token id or a logprob that is not finite")
    return rows


def lay_out(groups: Sequence[Group]) -> pa.RecordBatch:
    """With no checks: imported samples may lack logprobs, which are then NaN.

    One conversion of all the rows takes a third of the time of one for each column.
    """
    rows = [(g.task, g.prompt_tokens, *astuple(g)[3:], [*map(_row, g.samples)]) for g in groups]
    return pa.RecordBatch.from_struct_array(pa.array(rows, _ROW)).replace_schema_metadata({FORMAT_KEY: FORMAT})


def _row(sample: Sample) -> tuple[Any, ...]:
    """A sample's fields stand in the order of its columns."""
    row = [*astuple(sample)]
    row[_VERSIONS], row[_MASK] = [*map(astuple, sample.versions)], [*map(astuple, sample.mask)]
    if sample.experts is not None:
        row[_EXPERTS] = [*sample.experts]
    return tuple(row)


def from_arrow(batch: pa.RecordBatch) -> list[Group]:
    """The groups of a batch. Their arrays are read-only views of it."""
    tasks, prompt_tokens, *rest, nested = batch.columns
    columns = [read(column) for read, column in zip(_READERS, nested.flatten().flatten(), strict=True)]
    samples = _split(nested, list(map(Sample, *columns)))
    return list(map(Group, _plain(tasks), _vectors(prompt_tokens), samples, *map(_plain, rest)))


def _sound(tokens: NDArray[np.int32], logprobs: Any) -> bool:
    return bool(tokens.min(initial=0) >= 0 and np.isfinite(logprobs).all())


def _fault(group: Group, finished: bool) -> str | None:
    if not len(group.prompt_tokens) or not group.samples:
        return "it has no prompt tokens or no samples"
    for index, sample in enumerate(group.samples):
        length = len(sample.tokens)
        if sample.index != index:
            return f"sample {sample.index} stands at place {index}"
        if length and np.asarray(sample.tokens).dtype.kind not in "iu":  # pyarrow would round them
            return f"the token ids of sample {index} are not whole numbers"
        if len(sample.logprobs) != length:
            return f"sample {index} has {length} tokens and {len(sample.logprobs)} logprobs"
        if not _covers(sample.versions, length) or not _covers(sample.mask, length):
            return f"the version or mask spans of sample {index} do not cover its {length} tokens"
        if finished and sample.experts is not None and len(sample.experts) >= len(group.prompt_of(sample)) + length:
            return f"sample {index} has routed experts for more positions than it has"
        if finished and not (length and sample.finish_reason in ("stop", "length")) and not _failed_episode(sample):
            return f"sample {index} is not finished"
        if finished and (not sample.error if sample.reward is None else not math.isfinite(sample.reward)):
            return f"sample {index} has the reward {sample.reward}"
    return None


def _failed_episode(sample: Sample) -> bool:
    return sample.episode is not None and sample.reward is None


def _covers(spans: Sequence[VersionSpan | MaskSpan], length: int) -> bool:
    for span in spans:
        if span.length <= 0:
            return False
        length -= span.length
    return length == 0


def _plain(column: pa.Array) -> list[Any]:
    return [None] * len(column) if column.null_count == len(column) else column.to_pylist()


def _vectors(lists: pa.Array) -> list[Any]:
    if lists.null_count == len(lists):
        return [None] * len(lists)
    if lists.null_count:
        return [it.values.to_numpy() if it.is_valid else None for it in lists]
    return _split(lists, lists.flatten().to_numpy())


def _matrices(lists: pa.Array) -> list[Any]:
    if lists.null_count == len(lists):
        return [None] * len(lists)
    return [it.values.flatten().to_numpy().reshape(len(it), -1) if it.is_valid else None for it in lists]


def _spans(kind: type, lists: pa.Array) -> list[Any]:
    return _split(lists, list(map(kind, *(field.to_pylist() for field in lists.flatten().flatten()))))


def _split(lists: pa.Array, values: Any) -> list[Any]:
    first = (offsets := lists.offsets.to_pylist())[0]
    return [values[start - first : end - first] for start, end in pairwise(offsets)]


_NESTED: dict[str, Callable[[pa.Array], list[Any]]] = {
    **dict.fromkeys(["tokens", "logprobs", "own_prompt"], _vectors),
    "version_spans": partial(_spans, VersionSpan),
    "mask_spans": partial(_spans, MaskSpan),
    "routed_experts": _matrices,
}
_READERS = [_NESTED.get(field.name, _plain) for field in _SAMPLE]
