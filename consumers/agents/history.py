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
    turn: Turn | None = None  # that gave this message as its reply


class Place(Struct, frozen=True):
    """Where a request goes on from."""

    parent: Turn | None
    node: _Node
    messages: Sequence[Message]  # after the parent's reply
    tools: Sequence[Tool]


class History:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._roots: dict[bytes, _Node] = {}  # by the tools offered
        self._replies: dict[_Gist, Turn] = {}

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
        start = 0
        for count, gist in enumerate(gists, 1):
            if gist not in node.after:
                break
            if (node := node.after[gist]).turn:
                found, start = node, count
        return Place(found.turn, found, msgspec.json.decode(msgspec.json.encode(messages[start:])), tools)

    def context(self, place: Place) -> list[int]:
        """The tokens after the parent's reply. Replies that a rewritten history has moved keep their tokens too."""
        tokens: list[int] = []
        before, start, messages = place.parent, 0, place.messages
        moved = [(at, self._replies.get(_gist(message))) for at, message in enumerate(messages) if at or before]
        for end, turn in [*((at, turn) for at, turn in moved if turn), (len(messages), None)]:
            if before:
                reply = messages[start - 1] if start else before.messages[-1]
                tokens += self._template.bridge(reply, before.draft.tokens[-1], messages[start:end])
            else:
                tokens += self._template.opening(messages[:end], place.tools)
            tokens += turn.draft.tokens if turn else ()
            before, start = turn, end + 1
        return tokens

    def add(self, place: Place, turn: Turn) -> None:
        node = place.node
        for message in turn.messages:
            node = node.after.setdefault(_gist(message), _Node())
        node.turn = self._replies[_gist(turn.messages[-1])] = turn


def _gist(message: Message) -> _Gist:
    """What a client keeps of a message. It may drop the reasoning, trim the text, and rename the calls."""
    role, content, calls = message["role"], message.get("content") or "", message.get("tool_calls")
    trimmed = content.strip()
    called = _encode([(it["function"]["name"], it["function"]["arguments"]) for it in calls]) if calls else b""
    return role, trimmed if role == "assistant" else content, called
