"""slime's `.pt` dumps of rollouts as groups. Only data is unpickled: a file that names any other code is refused."""

import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from rollbook.schemas.errors import InputError, describe
from rollbook.schemas.records import FinishReason
from rollbook.schemas.samples import Group, MaskSpan, Sample, VersionSpan

_Numbered = list[tuple[int, dict[str, Any]]]  # rows, each with its place in the file
_FINISH: dict[str, FinishReason] = {"completed": "stop", "truncated": "length"}
_REBUILDERS = (np.zeros(1).__reduce__()[0], np.float32().__reduce__()[0])
_PLAIN_DATA: list[Any] = [
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdUS"},
    *((it, f"numpy.{core}.multiarray.{it.__name__}") for it in _REBUILDERS for core in ("core", "_core")),  # type: ignore[union-attr]
]


class Dump(NamedTuple):
    groups: list[Group]  # their tasks are not named yet
    origins: list[str]


def find(paths: Sequence[Path]) -> list[Path]:
    """The files, and those in the folders, in the order of the numbers in their names."""
    files = [file for path in paths for file in (path.glob("*.pt") if path.is_dir() else [path])]
    files = [file for file in files if file in paths or not file.name.startswith("eval")]
    if missing := [path for path in files if not path.is_file()] or ([] if files else list(paths)):
        raise InputError(f"there is no dump at {missing[0]}")
    unique = {file.resolve(): file for file in files}.values()
    return sorted(unique, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def read(path: Path, step: int, reward_key: str | None) -> Dump:
    """A dump's samples, as sampled by the weights of the step before `step`."""
    grouped: dict[Any, _Numbered] = {}
    for number, row in enumerate(_load(path)):
        key = row.get("group_index")
        grouped.setdefault(repr(row.get("prompt")) if key is None else key, []).append((number, row))
    dump = Dump([], [])
    for members in grouped.values():
        for prompt, rows in _by_prompt(path, members).items():
            samples = []
            for index, (number, row) in enumerate(rows):
                try:
                    samples.append(_sample(row, index, step, reward_key))
                except (TypeError, ValueError, OverflowError) as error:
                    raise InputError(f"{path}: sample {number} cannot be read: {error}") from None
            first = rows[0][1]
            texts = [_json(value) for value in (first.get("prompt"), first.get("label"), first.get("metadata") or {})]
            dump.groups.append(Group("", np.array(prompt, np.int32), samples, *texts))  # type: ignore[arg-type]
            dump.origins.append(f"{path.name}:{rows[0][0]}")
    return dump


def _load(path: Path) -> list[dict[str, Any]]:
    try:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds {named[1]}, which is not plain data" if named else "it is not a file of torch.save"
        raise InputError(f"{path} is not loaded: {cause}") from None
    except Exception as error:  # a damaged archive fails in many ways
        raise InputError(f"{path} cannot be read as a dump: {describe(error)}") from None
    rows = loaded.get("samples") if isinstance(loaded, dict) else None
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path} is not a dump of slime's rollouts: it has no list of samples")
    return rows


def _by_prompt(path: Path, members: _Numbered) -> dict[tuple[int, ...], _Numbered]:
    """A group has one prompt, so one whose samples differ in theirs becomes several."""
    found: dict[tuple[int, ...], _Numbered] = {}
    for number, row in members:
        try:
            tokens, length = np.asarray(row["tokens"], np.int32), int(row["response_length"])
            if tokens.ndim != 1 or not 0 <= length < len(tokens):
                raise ValueError(f"it has {tokens.size} tokens, and a response of {length}")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: sample {number} has no usable tokens: {describe(error)}") from None
        start = len(tokens) - length
        found.setdefault(tuple(tokens[:start].tolist()), []).append((number, row | {"tokens": tokens[start:]}))
    return found


def _sample(row: dict[str, Any], index: int, step: int, reward_key: str | None) -> Sample:
    tokens, status = row["tokens"], str(row.get("status") or "completed").lower()
    mask, logprobs = (
        np.full(len(tokens), default, kind) if row.get(key) is None else np.asarray(row[key], kind)
        for key, default, kind in (("loss_mask", 1, np.bool_), ("rollout_log_probs", np.nan, np.float32))
    )
    if mask.shape != tokens.shape or logprobs.shape != tokens.shape:
        raise ValueError(f"it has {len(tokens)} response tokens, {mask.size} mask values and {logprobs.size} logprobs")
    starts = np.flatnonzero(np.diff(mask.astype(np.int8), prepend=-1)).tolist()
    spans = [
        MaskSpan(bool(mask[start]), end - start) for start, end in zip(starts, [*starts[1:], len(mask)], strict=False)
    ]
    reward, error = _reward(row.get("reward"), reward_key)
    if status not in _FINISH or not len(tokens):
        reward, error = None, f"its status was {status}, with {len(tokens)} tokens"
    details = {key: row[key] for key in ("index", "weight_versions", "status", "reward") if row.get(key) is not None}
    return Sample(
        index,
        0,
        tokens,
        logprobs.astype(np.float32),
        [VersionSpan(step - 1, step - 1, len(tokens))] if len(tokens) else [],
        spans,
        _FINISH.get(status, "stop"),
        reward,
        str(row.get("response") or ""),
        error=error,
        details=_json({"slime": details}),
    )


def _reward(given: Any, key: str | None) -> tuple[float | None, str | None]:
    if isinstance(given, dict):
        keys = [key] if key else list(given) if len(given) == 1 else [it for it in ("score", "reward") if it in given]
        if len(keys) != 1 or keys[0] not in given:
            raise ValueError(f"its reward has the parts {list(given)}; name one with --reward-key")
        given = given[keys[0]]
    if given is None or not np.isfinite(float(given)):
        return None, f"its reward was {given}"
    return float(given), None


def _json(value: Any) -> str:
    def plain(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic | torch.Tensor) else repr(item)

    try:
        return msgspec.json.encode(value, enc_hook=plain).decode()
    except (TypeError, RecursionError):
        return msgspec.json.encode(repr(value)).decode()
