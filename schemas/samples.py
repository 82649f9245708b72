"""Groups of samples, and their form in Arrow: a row for each group, so that its prompt is stored once."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from rollbook.schemas.errors import InputError
from rollbook.schemas.records import FinishReason

FORMAT = "1"
FORMAT_KEY = b"rollbook.samples"


class VersionSpan(Struct, frozen=True):
    version: int
    step: int
    length: int


class MaskSpan(Struct, frozen=True):
    trained: bool
    length: int


class Sample(Struct, frozen=True, eq=False):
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


def to_arrow(groups: Sequence[Group], *, finished: bool) -> pa.RecordBatch:
    """Check the groups and lay them out in columns."""
    for group in groups:
        if fault := _fault(group, finished):
            raise InputError(f"task {group.task} cannot be stored: {fault}")
    rows = lay_out(groups)
    stored = rows.column("samples").values
    tokens, logprobs = (stored.field(name).values.to_numpy() for name in ("tokens", "logprobs"))
    if not np.isfinite(logprobs).all() or tokens.min(initial=0) < 0:
        task = next(g.task for g in groups for s in g.samples if not (np.isfinite(s.logprobs) & (s.tokens >= 0)).all())
        raise InputError(f"task {task} cannot be stored: it has a negative token id or a logprob that is not finite")
    return rows


def lay_out(groups: Sequence[Group]) -> pa.RecordBatch:
    """With no checks: imported samples may lack logprobs, which are then NaN."""
    samples = [sample for group in groups for sample in group.samples]
    tokens = _numbers([sample.tokens for sample in samples], np.int32)
    logprobs = _numbers([sample.logprobs for sample in samples], np.float32)
    fields = [
        pa.array([sample.index for sample in samples], pa.int32()),
        pa.array([sample.seed for sample in samples], pa.int64()),
        tokens,
        logprobs,
        pa.array([[(v.version, v.step, v.length) for v in s.versions] for s in samples], pa.large_list(_VERSION_SPAN)),
        pa.array([[(m.trained, m.length) for m in s.mask] for s in samples], pa.large_list(_MASK_SPAN)),
        pa.array([sample.finish_reason for sample in samples], pa.large_string()),
        pa.array([sample.reward for sample in samples], pa.float64()),
        pa.array([sample.text for sample in samples], pa.large_string()),
        _matrices([sample.experts for sample in samples]),
        pa.array([sample.error for sample in samples], pa.large_string()),
        pa.array([sample.details for sample in samples], pa.large_string()),
        pa.array([sample.rollout for sample in samples], pa.int32()),
        pa.array([sample.own_prompt for sample in samples], pa.large_list(pa.int32())),
        pa.array([sample.messages for sample in samples], pa.large_string()),
        pa.array([sample.episode for sample in samples], pa.large_string()),
    ]
    columns = [
        [group.task for group in groups],
        _numbers([group.prompt_tokens for group in groups], np.int32),
        [group.prompt for group in groups],
        [group.label for group in groups],
        [group.metadata for group in groups],
        [group.generate_seconds for group in groups],
        [group.reward_seconds for group in groups],
        _lists([len(group.samples) for group in groups], pa.StructArray.from_arrays(fields, type=_SAMPLE)),
    ]
    return pa.record_batch(columns, schema=SCHEMA)


def from_arrow(batch: pa.RecordBatch) -> list[Group]:
    """The groups of a batch. Their arrays are read-only views of it."""
    tasks, prompt_tokens, prompts, labels, metadata, generating, scoring, nested = batch.columns
    index, seed, tokens, logprobs, versions, masks, finish_reason, reward, text, *rest = nested.flatten().flatten()
    experts, errors, details, rollouts, own_prompts, messages, episodes = rest
    samples = list(
        map(
            Sample,
            index.to_pylist(),
            seed.to_pylist(),
            _split(tokens, tokens.flatten().to_numpy()),
            _split(logprobs, logprobs.flatten().to_numpy()),
            _split(versions, list(map(VersionSpan, *(field.to_pylist() for field in versions.flatten().flatten())))),
            _split(masks, list(map(MaskSpan, *(field.to_pylist() for field in masks.flatten().flatten())))),
            finish_reason.to_pylist(),
            reward.to_pylist(),
            text.to_pylist(),
            _unpack_matrices(experts),
            errors.to_pylist(),
            details.to_pylist(),
            rollouts.to_pylist(),
            _unpack_vectors(own_prompts),
            messages.to_pylist(),
            episodes.to_pylist(),
        )
    )
    return list(
        map(
            Group,
            tasks.to_pylist(),
            _split(prompt_tokens, prompt_tokens.flatten().to_numpy()),
            _split(nested, samples),
            prompts.to_pylist(),
            labels.to_pylist(),
            metadata.to_pylist(),
            generating.to_pylist(),
            scoring.to_pylist(),
        )
    )


def _fault(group: Group, finished: bool) -> str | None:
    if not len(group.prompt_tokens) or not group.samples:
        return "it has no prompt tokens or no samples"
    for index, sample in enumerate(group.samples):
        length = len(sample.tokens)
        if sample.index != index:
            return f"sample {sample.index} stands at place {index}"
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


def _lists(lengths: Sequence[int], values: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(pa.array(list(accumulate(lengths, initial=0)), pa.int64()), values)


def _numbers(arrays: Sequence[NDArray[Any]], dtype: type[np.generic]) -> pa.Array:
    return _lists([len(array) for array in arrays], pa.array(np.concatenate(arrays, dtype=dtype)))


def _matrices(matrices: Sequence[NDArray[np.int16] | None]) -> pa.Array:
    present = [matrix for matrix in matrices if matrix is not None]
    if not present:
        return pa.nulls(len(matrices), _SAMPLE.field("routed_experts").type)
    widths = np.repeat([0, *(matrix.shape[1] for matrix in present)], [1, *map(len, present)])
    rows = pa.LargeListArray.from_arrays(widths.cumsum(), np.concatenate(present, axis=None, dtype=np.int16))
    offsets = list(accumulate((0 if matrix is None else len(matrix) for matrix in matrices), initial=0))
    return pa.LargeListArray.from_arrays(offsets, rows, mask=pa.array([matrix is None for matrix in matrices]))


def _unpack_matrices(lists: pa.Array) -> list[NDArray[np.int16] | None]:
    if lists.null_count == len(lists):
        return [None] * len(lists)
    return [it.values.flatten().to_numpy().reshape(len(it), -1) if it.is_valid else None for it in lists]


def _unpack_vectors(lists: pa.Array) -> list[NDArray[np.int32] | None]:
    if lists.null_count == len(lists):
        return [None] * len(lists)
    return [it.values.to_numpy() if it.is_valid else None for it in lists]


def _split(lists: pa.Array, values: Any) -> list[Any]:
    offsets = lists.offsets.to_numpy()
    edges = (offsets - offsets[0]).tolist()
    return [values[start:end] for start, end in pairwise(edges)]
