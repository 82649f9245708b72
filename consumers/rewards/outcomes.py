"""Reads what a reward, a hook or a filter gave back. Whatever is not clearly a result is an error."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, SupportsFloat, runtime_checkable

import msgspec

from rollbook.consumers.rewards.messages import Outcome
from rollbook.schemas.config.values import LARGEST
from rollbook.schemas.errors import UnavailableError, describe, redacted

MAX_EXTRAS_BYTES = 1 << 20
_MAX_REASON = 200  # characters; a filter's goes into the journal
_MAX_CAUSES = 16


@runtime_checkable
class _Verdict(Protocol):
    """slime's `DynamicFilterOutput`."""

    keep: Any
    reason: Any


@runtime_checkable
class _Array(Protocol):
    def tolist(self) -> Any: ...


def of_reward(result: Any, key: str | None) -> Outcome:
    if not isinstance(result, Mapping):
        return _number(result)
    keys = [key] if key else ["score", "reward"]
    found = next((name for name in keys if name in result), None)
    if found is None:
        return Outcome(error=f"returned {_shown(list(result))} and no {' or '.join(keys)}; set reward.key")
    outcome = _number(result[found])
    return with_extras(outcome, {name: value for name, value in result.items() if name != found})


def of_hook(result: Any) -> Outcome:
    result = _plain(result)
    return _number(result) if isinstance(result, int | float) and not isinstance(result, bool) else of_filter(result)


def of_filter(result: Any) -> Outcome:
    match _plain(result):
        case None | True:
            return Outcome()
        case False:
            keep, reason = False, None
        case str(reason) if reason:
            keep = False
        case _Verdict(keep=keep, reason=reason) | (keep, str() | None as reason):
            pass
        case _:
            return Outcome(error=f"returned {_shown(result)}, not true, false or a reason")
    return Outcome() if keep else Outcome(dropped=" ".join(str(reason or "it gave no reason").split())[:_MAX_REASON])


def of_exception(error: BaseException) -> Outcome:
    """A refused connection is an outage, however an HTTP client has wrapped it."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None or isinstance(cause, ConnectionRefusedError | UnavailableError):
            break
        cause = cause.__cause__ or cause.__context__
    outage = isinstance(cause, ConnectionRefusedError | UnavailableError)
    return Outcome(error=f"raised {describe(error)}", outage=outage)


def one_each(result: Any, count: int) -> list[Any] | Outcome:
    """A group function's result for each sample, or the error that they all share."""
    result = _plain(result)
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
        return Outcome(error=f"returned {_shown(result)}, not a list with an item for each sample")
    results = list(result)
    return results if len(results) == count else Outcome(error=f"returned {len(results)} results for {count} samples")


def with_extras(outcome: Outcome, extras: Mapping[Any, Any]) -> Outcome:
    """Extras that cannot be stored are replaced by a note, since the reward itself is sound."""
    if not extras:
        return outcome
    try:
        data = msgspec.json.encode(outcome.extras | {str(k): v for k, v in extras.items()}, enc_hook=_storable)
        stored = msgspec.json.decode(data) if len(data) <= MAX_EXTRAS_BYTES else {"omitted": "they are over 1 MiB"}
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        stored = {"omitted": describe(error)}
    return msgspec.structs.replace(outcome, extras=stored)


def _number(result: Any) -> Outcome:
    result = _plain(result)
    if isinstance(result, SupportsFloat) and not isinstance(result, str) and abs(float(result)) <= LARGEST:
        return Outcome(float(result))
    return Outcome(error=f"returned {_shown(result)}, not a finite number")


def _plain(value: Any) -> Any:
    """NumPy's and torch's arrays and scalars as Python's."""
    return value.tolist() if not isinstance(value, float | int | str) and isinstance(value, _Array) else value


def _storable(value: Any) -> Any:
    return value.tolist() if isinstance(value, _Array) else str(value)


def _shown(value: Any) -> str:
    return redacted(repr(value))[:60]
