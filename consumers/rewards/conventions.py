"""Calls a function the way that its parameters ask: as Rollbook, verl, TRL or slime would."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import msgspec

from rollbook.consumers.rewards.messages import Function, Question, Reply, Setup
from rollbook.schemas.episodes import summary_of
from rollbook.schemas.errors import InputError
from rollbook.schemas.messages import as_messages

_OWN = ("response", "label", "prompt", "metadata", "tokens", "finish_reason")
_OWN_GROUP = ("responses", "label", "prompt", "metadata", "tokens", "finish_reasons")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_GROUP = tuple(f"{name}s" for name in _VERL)
_VERL_RESPONSES = ("solution_str", "predict_str", "model_output")
_TRL = ("completions", "completion_ids", "prompts")
_LABELS = ("label", "answer", "solution", "ground_truth")
_PROMPTS = ("prompt", "question", "problem")


class Status(enum.Enum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    PENDING = "pending"
    ABORTED = "aborted"
    FAILED = "failed"

    def __eq__(self, other: object) -> bool:
        """Equal to slime's own member of that name, which is what its users compare with."""
        return isinstance(other, enum.Enum) and other.value == self.value

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass
class SlimeSample:
    Status: ClassVar[Any] = Status
    index: int
    prompt: Any
    response: str
    label: Any
    metadata: dict[str, Any]
    tokens: list[int]  # the prompt's, then the response's
    response_length: int
    status: enum.Enum
    reward: float | None
    remove_sample: bool = False

    def get_reward_value(self, args: object) -> float | None:
        return self.reward


class Call(NamedTuple):
    positional: list[Any]
    named: dict[str, Any]
    samples: list[SlimeSample]  # which a hook may change in place
    logged: list[dict[str, Any]]  # for each sample, by TRL's `log_extra` and `log_metric`


class MissingColumnError(Exception):
    pass


class Convention:
    def __init__(self, target: Callable[..., Any], function: Function, setup: Setup) -> None:
        self._options, self._setup = function.options, setup
        self._parameters = parameters = inspect.signature(target).parameters
        self._takes_all = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
        names = [name for name, it in parameters.items() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
        self._required = [n for n in names if parameters[n].default is inspect.Parameter.empty]
        self._required = [name for name in self._required if name not in self._options]
        self._slime = len(names) > 1 and (names[0].strip("_") == "args" or names[1] in ("sample", "samples"))
        self.is_trl = not self._slime and not {*_TRL}.isdisjoint(names)
        verl = not {*_VERL_RESPONSES, "solution_strs"}.isdisjoint(names)
        if self._slime:
            self.per_group = names[1].endswith(("samples", "group", "batch")) and "_or_" not in names[1]
            self._required = [name for name in self._required if name not in names[:2]]
        else:
            plural = {"responses", "solution_strs", "rewards", "samples", "finish_reasons"}
            self.per_group = self.is_trl or function.role == "filter" or not plural.isdisjoint(names)
        own, of_verl = (_OWN_GROUP, _VERL_GROUP) if self.per_group else (_OWN, _VERL)
        scored = () if function.role == "reward" else ("rewards" if self.per_group else "reward",)
        others = ("samples", "data_source", "episodes") if self.per_group else ("sample", "episode", *_VERL_RESPONSES)
        self._usual = () if self._slime else (*(of_verl if verl else own), *scored)
        self._known = () if self._slime else tuple(dict.fromkeys((*own, *scored, *of_verl, *others, "messages")))
        self.needs_label = not {*_LABELS, "ground_truths"}.isdisjoint(self._required)
        sees_samples = self._slime or self.is_trl or self._takes_all or not {*self._known}.isdisjoint(names)
        self.is_factory = inspect.isclass(target) or not sees_samples
        self._check(function, names)

    def _check(self, function: Function, names: list[str]) -> None:
        if function.role == "filter" and not self.per_group:
            raise InputError("a filter judges a group, so its second parameter must be samples")
        if not self.is_trl and (unknown := [name for name in self._required if name not in self._known]):
            known = f"one of {', '.join(self._known)}, nor " if self._known else ""
            raise InputError(f"its parameter {unknown[0]} is not {known}one of its options")
        if not (self._takes_all or self._slime) and (unknown := [name for name in self._options if name not in names]):
            raise InputError(f"it has no parameter for the option {unknown[0]}")

    def call(self, question: Question, replies: list[Reply]) -> Call:
        """Each call gets objects of its own, since a function may change them."""
        prompt, label, row = map(msgspec.json.decode, (question.prompt, question.label, question.metadata))
        row = row if isinstance(row, dict) else {}
        samples = [_slime_sample(reply, prompt, label, row, question.prompt_tokens) for reply in replies]
        call = Call([], {}, samples, [{} for _ in replies])
        if self._slime:
            args = SimpleNamespace(**{"reward_key": None} | self._options)
            call.positional.extend([args, samples if self.per_group else samples[0]])
            call.named.update({name: value for name, value in self._options.items() if name in self._parameters})
            return call
        if self.is_trl:
            offered = self._for_trl(prompt, label, row, replies, question.step, call.logged)
            usual = tuple(offered)
        else:
            offered, usual = self._by_name(prompt, label, row, replies, samples), self._usual
        wanted = {*self._parameters, *(usual if self._takes_all else ())}
        call.named.update({name: value for name, value in offered.items() if name in wanted} | self._options)
        if missing := [name for name in self._required if name not in call.named]:
            raise MissingColumnError(f"needs the column {missing[0]}, which the row lacks")
        return call

    def _by_name(
        self, prompt: Any, label: Any, row: dict[str, Any], replies: list[Reply], samples: list[SlimeSample]
    ) -> dict[str, Any]:
        shared = {"prompt": prompt, "label": label, "metadata": row, "data_source": row.get("data_source")}
        each = [
            dict.fromkeys(("response", *_VERL_RESPONSES), reply.text)
            | {"tokens": reply.tokens, "finish_reason": reply.finish_reason, "reward": reply.reward, "sample": sample}
            | {"ground_truth": label, "extra_info": _inner(row, "extra_info"), "data_source": shared["data_source"]}
            | {"messages": _messages(prompt, reply), "episode": summary_of(reply.episode)}
            for reply, sample in zip(replies, samples, strict=True)
        ]
        if not self.per_group and (files := summary_of(replies[0].episode).files):
            shared["metadata"] = row | {"files": files}
        if self.per_group:
            each = [{name.removesuffix("s") + "s": [one[name] for one in each] for name in each[0]}]
        return {name: value for name, value in (shared | each[0]).items() if name in self._known}

    def _for_trl(
        self,
        prompt: Any,
        label: Any,
        row: dict[str, Any],
        replies: list[Reply],
        step: int,
        logged: list[dict[str, Any]],
    ) -> dict[str, Any]:
        def log_extra(column: str, values: list[Any]) -> None:
            for extras, value in zip(logged, values, strict=False):
                extras[column] = value

        labels = () if label is None else _LABELS  # they go by their usual names, unless the row has such columns
        columns = dict.fromkeys(_PROMPTS, prompt) | dict.fromkeys(labels, label) | row
        chat = self._is_conversational(prompt)
        prompt = as_messages(prompt) if chat and isinstance(prompt, str) else prompt
        return {name: [value] * len(replies) for name, value in columns.items()} | {
            "prompts": [prompt] * len(replies),
            "completions": [_completion(it) if chat else it.text for it in replies],
            "environments": [SimpleNamespace(**summary_of(it.episode).state) for it in replies],
            "completion_ids": [reply.tokens for reply in replies],
            "trainer_state": SimpleNamespace(global_step=step),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(replies)),
        }

    def _is_conversational(self, prompt: Any) -> bool:
        if self._setup.conversational is not None:
            return self._setup.conversational
        completions = self._parameters.get("completions")
        annotation = str(completions.annotation).lower() if completions else ""
        says_text, says_messages = "list[str]" in annotation, "dict" in annotation
        return isinstance(prompt, list) if says_text == says_messages else says_messages


def _messages(prompt: Any, reply: Reply) -> Any:
    if reply.messages:
        return msgspec.json.decode(reply.messages)
    return [*as_messages(prompt), *_completion(reply)]


def _completion(reply: Reply) -> Any:
    if reply.messages:
        return msgspec.json.decode(reply.messages)[summary_of(reply.episode).prompt_messages :]
    return [{"role": "assistant", "content": reply.text}]


def _slime_sample(reply: Reply, prompt: Any, label: Any, row: dict[str, Any], before: list[int]) -> SlimeSample:
    status = Status.TRUNCATED if reply.finish_reason == "length" else Status.COMPLETED
    metadata, tokens = row | _inner(row, "metadata"), (reply.own_prompt or before) + reply.tokens
    return SlimeSample(
        reply.index, prompt, reply.text, label, metadata, tokens, len(reply.tokens), status, reply.reward
    )


def _inner(row: dict[str, Any], name: str) -> dict[str, Any]:
    """The object in that column, which a table may hold as JSON text. A row with none is its own."""
    value = row.get(name)
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = msgspec.json.decode(value)
        except msgspec.DecodeError:
            return dict(row)
    return dict(value if isinstance(value, dict) else row)
