"""Finds an episode's own turns in the messages that it is sent, so that their tokens are used as they were sampled."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from rollbook.consumers.agents.chat import Message, Tool
from rollbook.consumers.agents.templating import Template
from rollbook.consumers.agents.turns import Turn
from rollbook.schemas.errors import InputError, describe

_encode = msgspec.json.Encoder(order="sorted").encode
_Gist = tuple[str, str, bytes]


class _Node(Struct):
    after: dict[_Gist, "_Node"] = {}
    turns: list[Turn] = []  # that gave this message as their reply


class Place(Struct, frozen=True):
    """Where a request goes on from."""

    parent: Turn | None
    node: _Node
    messages: Sequence[Message]  # after the parent's reply
    tools: Sequence[Tool]
    system: Sequence[Message]


class History:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._roots: dict[bytes, _Node] = {}  # by the tools offered
        self._sequels: dict[Turn, _Node] = {}
        self._replies: dict[_Gist, list[Turn]] = {}
        self._written: set[_Gist] = set()  # by the agent, as in a worked example, before any reply was like them

    def find(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Place:
        """The latest turn whose messages, and reply, begin these."""
        try:
            gists, offered = list(map(_gist, messages)), _encode(tools)
        except (TypeError, LookupError, AttributeError, ValueError) as error:
            raise InputError(
                f"each message must be a dict with a role and text as content: {describe(error)}"
            ) from None
        if not gists or gists[-1][0] == "assistant":
            raise InputError("the last message must be one to answer")
        node = found = self._roots.setdefault(offered, _Node())
        parent, start = None, 0
        for at, gist in enumerate(gists):
            if gist not in node.after:
                break
            if (node := node.after[gist]).turns:
                parent, start = self._meant(node.turns, messages[at], gists[at + 1]), at + 1
                node = found = self._sequels[parent]
        new = msgspec.json.decode(msgspec.json.encode(messages[start:]))
        return Place(parent, found, new, tools, messages[: gists[0][0] == "system"])

    def context(self, place: Place) -> list[int]:
        """The tokens after the parent's reply. Replies that a rewritten history has moved keep their tokens too."""
        tokens: list[int] = []
        before, start, messages = place.parent, 0, place.messages
        moved = [(at, self._moved(message)) for at, message in enumerate(messages) if at or before]
        for end, turn in [*((at, turn) for at, turn in moved if turn), (len(messages), None)]:
            if before:
                reply = messages[start - 1] if start else before.messages[-1]
                tokens += self._template.bridge(reply, before.draft.tokens[-1], messages[start:end], place.system)
            else:
                tokens += self._template.opening(messages[:end], place.tools)
            tokens += turn.draft.tokens if turn else ()
            before, start = turn, end + 1
        return tokens

    def add(self, place: Place, turn: Turn) -> None:
        node, gists = place.node, list(map(_gist, turn.messages))
        for gist in gists:
            node = node.after.setdefault(gist, _Node())
        self._written.update(gist for gist in gists[:-1] if gist[0] == "assistant" and gist not in self._replies)
        self._replies.setdefault(gists[-1], []).append(turn)
        node.turns.append(turn)
        self._sequels[turn] = _Node()

    def _moved(self, message: Message) -> Turn | None:
        gist = _gist(message)
        return (
            self._meant(self._replies[gist], message) if gist in self._replies and gist not in self._written else None
        )

    def _meant(self, turns: list[Turn], message: Message, following: _Gist | None = None) -> Turn:
        """Of replies that read alike: that with the same calls, or reasoning, or sequel, or else the latest."""

        def likeness(turn: Turn) -> list[bool]:
            same = [turn.messages[-1].get(key) == message.get(key) for key in ("tool_calls", "reasoning_content")]
            return [*same, following in self._sequels[turn].after]

        return turns[0] if len(turns) == 1 else max(reversed(turns), key=likeness)


def _gist(message: Message) -> _Gist:
    """What a client keeps of a message. It may drop the reasoning, trim the text, and rename the calls."""
    role, content, calls = message["role"], message.get("content") or "", message.get("tool_calls")
    trimmed = content.strip()
    called = _encode([(it["function"]["name"], it["function"]["arguments"]) for it in calls]) if calls else b""
    return role, trimmed if role == "assistant" else content, called
