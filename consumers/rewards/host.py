"""The process in which users' functions run, on the main thread, where they can be killed.

It speaks JSON lines over one socket: it reads its setup and greets, then answers each question with outcomes.
"""

import asyncio
import inspect
import os
import signal
import socket
import sys
from typing import Any

import msgspec

from rollbook.consumers.rewards import outcomes
from rollbook.consumers.rewards.conventions import Call, Convention, MissingColumnError, SlimeSample
from rollbook.consumers.rewards.loading import load
from rollbook.consumers.rewards.messages import Function, Greeting, Outcome, Question, Reach, Reply, Setup, Traits
from rollbook.schemas.errors import describe


class _Hosted:
    def __init__(self, function: Function, setup: Setup) -> None:
        self._function, self._seconds = function, setup.timeout_seconds
        self._target = load(function, setup.folder)
        self._convention = Convention(self._target, function, setup)
        if self._convention.is_factory and callable(made := self._target(**function.options)):
            self._target = made
            self._convention = Convention(made, msgspec.structs.replace(function, options={}), setup)
        overlaps = any(map(inspect.iscoroutinefunction, (self._target, type(self._target).__call__)))
        reach: Reach = "group" if self._convention.per_group else "samples" if overlaps else "sample"
        self.traits = Traits(reach, self._convention.needs_label)

    def answer(self, question: Question, runner: asyncio.Runner) -> list[Outcome]:
        """A plain function is called outside the event loop, so that it may run one of its own."""
        shares = [question.replies] if self._convention.per_group else [[reply] for reply in question.replies]
        try:
            calls = [self._convention.call(question, share) for share in shares]
        except MissingColumnError as error:
            return self._shared(Outcome(error=str(error)), question.replies)
        results = [self._begin(call) for call in calls]
        if any(map(inspect.isawaitable, results)):
            results = runner.run(self._finish_all(results))
        signal.alarm(0)  # one that was left set must not go off in another sample's time
        return [outcome for each in zip(results, calls, shares, strict=True) for outcome in self._read(*each)]

    def _begin(self, call: Call) -> Any:
        try:
            return self._target(*call.positional, **call.named)
        except BaseException as error:  # it is the user's code, and may raise anything
            return self._failure(error)

    async def _finish_all(self, results: list[Any]) -> list[Any]:
        return await asyncio.gather(*map(self._finish, results))

    async def _finish(self, result: Any) -> Any:
        deadline = asyncio.timeout(self._seconds)
        try:
            async with deadline:
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            return Outcome(error=f"took more than {self._seconds:g} s") if deadline.expired() else self._failure(error)

    def _failure(self, error: BaseException) -> Outcome:
        outcome = outcomes.of_exception(error)
        if self._convention.is_trl and isinstance(error, TypeError) and "string indices" in str(error):
            return Outcome(error=f"{outcome.error}; if it expects messages, set reward.conversational")
        return outcome

    def _read(self, result: Any, call: Call, replies: list[Reply]) -> list[Outcome]:
        try:
            if isinstance(result, Outcome):
                return self._shared(result, replies)
            if self._function.role == "filter":
                return [outcomes.of_filter(result)]
            silent = self._function.role == "hook" and result is None
            whole = self._convention.per_group and not silent
            results = outcomes.one_each(result, len(replies)) if whole else [result] * len(replies)
            if isinstance(results, Outcome):
                return self._shared(results, replies)
            if self._function.role == "hook":
                return list(map(_hooked, results, call.samples, replies))
            return list(map(self._scored, results, call.logged))
        except Exception as error:  # a result's own methods are the user's code too
            return self._shared(outcomes.of_exception(error), replies)

    def _scored(self, result: Any, logged: dict[str, Any]) -> Outcome:
        abstains = result is None and self._convention.is_trl
        return outcomes.with_extras(Outcome() if abstains else outcomes.of_reward(result, self._function.key), logged)

    def _shared(self, outcome: Outcome, replies: list[Reply]) -> list[Outcome]:
        return [outcome] * (1 if self._function.role == "filter" else len(replies))


def _hooked(result: Any, sample: SlimeSample, reply: Reply) -> Outcome:
    """slime's hooks change the sample in place."""
    if result is not None and result is not sample:
        return outcomes.of_hook(result)
    outcome = Outcome() if sample.reward == reply.reward else outcomes.of_reward(sample.reward, None)
    return msgspec.structs.replace(outcome, dropped="it set remove_sample" if sample.remove_sample else None)


def main(descriptor: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a function prints must not mix with a command's results
    sys.stdout = sys.stderr
    with socket.socket(fileno=int(descriptor)) as channel, channel.makefile("rb") as lines, asyncio.Runner() as runner:
        channel.set_inheritable(False)
        setup, error = msgspec.json.decode(lines.readline(), type=Setup), None
        hosted: list[_Hosted] = []
        try:
            hosted.extend(_Hosted(function, setup) for function in setup.functions)
        except Exception as failure:
            error = describe(failure)
        channel.sendall(msgspec.json.encode(Greeting([it.traits for it in hosted], error)) + b"\n")
        for line in lines:
            question = msgspec.json.decode(line, type=Question)
            channel.sendall(msgspec.json.encode(hosted[question.function].answer(question, runner)) + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
