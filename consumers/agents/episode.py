"""The handle through which an episode is generated. A turn is saved while the agent reads it, and before the next."""

import asyncio
import copy
import struct
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import Any

import msgspec
import xxhash
from msgspec import Struct

from rollbook.consumers.agents.chat import Listener, Message, Reply, Tool
from rollbook.consumers.agents.history import History
from rollbook.consumers.agents.parsing import Grammar, Reader
from rollbook.consumers.agents.templating import Template
from rollbook.consumers.agents.transcript import Transcript
from rollbook.consumers.agents.turns import Turn
from rollbook.consumers.rollout.generation import OutageError, TaskError
from rollbook.consumers.rollout.work import Assignment
from rollbook.schemas.errors import InputError, LimitError
from rollbook.schemas.records import pack_tokens

_CHARACTERS_PER_TOKEN = 256  # text this much longer than the limit is refused without being tokenised


class Setting(Struct, frozen=True):
    """What all of a worker's episodes share."""

    template: Template
    grammar: Grammar
    max_turns: int
    max_tokens: int  # in one sequence
    no_tools: str | None  # why the model cannot be given tools


class Answer(Reply, frozen=True, kw_only=True):
    """A reply, with what a custom rollout needs of it."""

    text: str  # as sampled, with any reasoning and calls
    tokens: list[int]
    turn: Turn


class Episode:
    """Implements `Chat`."""

    def __init__(self, setting: Setting, assignment: Assignment, seed: int, transcript: Transcript) -> None:
        self._setting, self._assignment, self._seed, self._transcript = setting, assignment, seed, transcript
        self._history = History(setting.template)
        self._asked: set[int] = set()  # the keys of turns that are running or done
        self._doing: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._saving: asyncio.Event | None = None
        self.turns: list[Turn] = []
        self.limit: LimitError | None = None  # once it has asked for more than it may have
        self.halted: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # by the engine's failure
        self.reward: float | None = None
        self.state: dict[str, Any] = {}

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        listener: Listener | None = None,
    ) -> Answer:
        if tools and self._setting.no_tools:
            raise InputError(self._setting.no_tools)
        place = self._history.find(messages, tools)
        await self._require_room(sum(len(it.get("content") or "") for it in place.messages) // _CHARACTERS_PER_TOKEN)
        context = self._history.context(place)
        answer = await self._turn(place.parent, context, list(place.messages), tools, max_tokens, stop, listener)
        self._history.add(place, answer.turn)
        return answer

    async def generate(
        self, *parts: Answer | str | Sequence[int], max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Answer:
        """Go on from text and token ids, with no chat template. An answer at the front stands for all up to its end."""
        template, context = self._setting.template, list[int]()
        parent = parts[0].turn if parts and isinstance(parts[0], Answer) else None
        for part in parts[bool(parent) :]:
            if isinstance(part, str):
                context += template.text(part, first=not parent and not context)
            else:
                context += part.tokens if isinstance(part, Answer) else template.checked(list(map(int, part)))
        if not parent and not context:
            raise InputError("there is nothing to go on from")
        given = {"role": "user", "content": template.tokenizer.decode(context, skip_special_tokens=True)}
        return await self._turn(parent, context, [given] if context else [], (), max_tokens, stop, None)

    async def once(self, name: str, work: Callable[[], Awaitable[Any]]) -> Any:
        """The result of `work`, which JSON must be able to hold. Once it is saved, no worker does the work again."""
        key = self._key(name.encode())
        async with self._doing[key]:
            if key not in self._transcript.notes:
                await self.saved()
                self._transcript.note(key, msgspec.json.encode(await work()).decode())
                self._saving = self._assignment.save()
        return msgspec.json.decode(self._transcript.notes[key])

    async def saved(self) -> None:
        """Wait until all that is finished is durable."""
        if self._saving:
            await self._saving.wait()

    async def _turn(
        self,
        parent: Turn | None,
        context: list[int],
        messages: list[Message],
        tools: Sequence[Tool],
        max_tokens: int | None,
        stop: Sequence[str],
        listener: Listener | None,
    ) -> Answer:
        stop, length = [stop] if isinstance(stop, str) else stop, (parent.length if parent else 0) + len(context)
        if max_tokens is not None and max_tokens < 1:
            raise InputError(f"a turn needs at least one token, not {max_tokens}")
        await self._require_room(length)
        limit = min(max_tokens or 2**31, self._assignment.sampling.max_new_tokens, self._setting.max_tokens - length)
        before = [struct.pack("<q", parent.key), pack_tokens(parent.draft.tokens)] if parent else []
        asked = self._key(*before, pack_tokens(context), msgspec.json.encode([limit, stop]))
        # The same request again is a new draw, unless the first was given up: then it goes on.
        key = next(key for again in count() if (key := self._key(struct.pack("<qq", asked, again))) not in self._asked)
        draft = self._transcript.draft(key)
        draft.limit, draft.prompt_length, draft.routed_before = limit, length, parent.draft.routed() if parent else 0
        turn = Turn(key, parent, context, draft, messages)
        prompt = turn.prompt()
        reader = Reader(self._setting.grammar, prompt, tools, stop, listener)
        self._asked.add(key)
        self.limit = None  # it may have made room
        try:
            reader.read(draft.tokens)
            if not draft.finish_reason:
                draft.watch = reader.read
                await self.saved()
                await self._assignment.generator.finish(self._assignment.lease, prompt, [draft], self._assignment.alive)
                self._saving = self._assignment.save()
        except (TaskError, OutageError) as error:  # not the agent's to catch, nor to be scored as its doing
            if not self.halted.done():
                self.halted.set_exception(error)
            await asyncio.Future()
        except BaseException:
            self._asked.discard(key)
            raise
        finally:
            draft.watch = None
        message, turn.text = reader.message(f"{key:016x}"), reader.text()
        messages.append(copy.deepcopy(message))
        self.turns.append(turn)
        return Answer(
            message,
            "length" if draft.finish_reason == "length" else "tool_calls" if "tool_calls" in message else "stop",
            length,
            len(draft.tokens),
            reader.stopped_at,
            text=turn.text,
            tokens=list(draft.tokens),
            turn=turn,
        )

    async def _require_room(self, length: int) -> None:
        setting = self._setting
        if len(self._asked) >= setting.max_turns:
            self.limit = LimitError(f"the episode has had its {setting.max_turns} turns (agent.max_turns)")
        elif length >= setting.max_tokens:
            self.limit = LimitError(f"the conversation has {length} tokens or more; the limit is {setting.max_tokens}")
        else:
            return
        error = self.limit
        await asyncio.sleep(0)  # or a caller that tries for ever would never let its deadline pass
        raise error

    def _key(self, *parts: bytes) -> int:
        return xxhash.xxh3_64_intdigest(b"".join(parts), self._seed) >> 1
