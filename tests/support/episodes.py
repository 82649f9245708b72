"""Episodes on a real worker and coordinator, with an engine that says what the test wants."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollbook.consumers.agents.assembly import episodes
from rollbook.consumers.engines.engine import Piece
from rollbook.consumers.rewards.pool import reward_pool
from rollbook.consumers.rollout.worker import Worker
from rollbook.pipeline import packs
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.schemas.episodes import summary_of
from rollbook.schemas.manifest import ModelFacts
from rollbook.schemas.records import Cursor, Policy, Prompt, pack_tokens
from tests.support.fakes import MemoryLog
from tests.support.queues import until, version
from tests.support.runs import manifest, running

TEMPLATES = Path(sys.prefix, "peers/trl/chat_templates")
_CONTROL = re.compile(r"<\|[\w:]+\|>|<\|\w+>|<\w+\|>|<\uff5c.+?\uff5c>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]")
_MERGES = [("u", "n"), ("d", "e"), ("de", "r"), ("un", "der")]


def tokenizer_for(template="qwen3", eos="<|im_end|>"):
    """Bytes, the word `under` and its halves, and the control tokens of a real model's chat template."""
    text = (TEMPLATES / f"{template}.jinja").read_text()
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*_CONTROL.findall(text), "<bos>", eos}))
    backend.add_tokens([it for it in ("<tool_call>", "</tool_call>", "<think>", "</think>") if it in text])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token=eos, chat_template=text)


def facts_of(tokenizer, stops=()):
    return ModelFacts("", "", len(tokenizer), 100_000, tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *stops]))


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class ScriptedEngine:
    """Says `script[n]` after n replies, or what `script(prompt)` gives. `hook` is awaited before each token."""

    def __init__(self, tokenizer):
        self.tokenizer, self.script, self.hook = tokenizer, [], None
        self.version, self.requests, self.tokens_made = 0, [], 0

    async def generate(self, request):
        [draw] = request.draws
        if request.prompt == [0]:
            failed = self.hook and await self.hook(None, 0) == "fail"
            yield [Piece(0, [1], [-0.5], self.version, 0, error="a made-up fault" if failed else None)]
            return
        self.requests.append(request)
        prompt = self.tokenizer.decode(request.prompt)
        turn = prompt.count("<|im_start|>assistant") - 1
        said = self.script(prompt) if callable(self.script) else self.script[min(turn, len(self.script) - 1)]
        tokens = [*(self.tokenizer.encode(said) if isinstance(said, str) else said), self.tokenizer.eos_token_id]
        for at in range(len(draw.tokens), min(len(tokens), len(draw.tokens) + draw.max_new_tokens)):
            order = await self.hook(turn, at) if self.hook else None
            if order == "abort":
                return
            if order == "fail":
                yield [Piece(0, [], [], self.version, 0, error="a made-up fault")]
                return
            self.tokens_made += 1
            yield [Piece(0, [tokens[at]], [-0.5], self.version, 0, "stop" if at == len(tokens) - 1 else None)]


class Rig:
    def __init__(self, store, folder, tokenizer=None):
        self.store, self.folder, self.tokenizer = store, folder, tokenizer or tokenizer_for()
        self.engine, self.facts = ScriptedEngine(self.tokenizer), facts_of(self.tokenizer)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    @asynccontextmanager
    async def coordinator(self, tasks=1, **row):
        messages = [{"role": "user", "content": "Go."}]
        tokens = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        async with coordinate(MemoryLog(), self.store, Policy(max_attempts=2)) as self.queue:
            await self.queue.join_trainer("t")
            await self.queue.publish("t", version(0))
            await self.queue.submit("s", 0, [Prompt(pack_tokens(tokens), '"Go."', "5", json.dumps(row))] * tasks)
            yield self.queue

    @asynccontextmanager
    async def worker(self, settings=(), **agent):
        """Leaving the block kills it."""
        usual = {"rollout.samples": 1, "reward.name": "last_number", "agent.folder": str(self.folder)}
        usual |= {"reward.folder": str(self.folder)} | {f"agent.{key}": value for key, value in agent.items()}
        described = manifest(usual | dict(settings), facts=self.facts)
        async with (
            reward_pool(described.config.reward) as scorer,
            episodes(described, self.tokenizer, [self.store.root]) as agents,
        ):
            worker = Worker(Reporter("w"), described, self.queue, self.store, self.engine, scorer, str, None, agents)
            async with running(worker.run(asyncio.Event())) as self.task:
                yield

    async def groups(self, count=1):
        async def settled():
            status = await self.queue.status()
            assert not status.last_dead, status.last_dead.reason
            return status.accepted == count or self.task.done()

        await until(settled, 90)
        return packs.read(self.store, (await self.queue.read(Cursor(), 1000)).groups)

    async def run(self, settings=(), row=(), **agent):
        async with self.coordinator(**dict(row)), self.worker(settings, **agent):
            [group] = await self.groups()
        return group

    def hang_at(self, *place):
        hung = asyncio.Event()

        async def hook(*at):
            if at == place:
                hung.set()
                await asyncio.Future()

        self.engine.hook = hook
        return hung

    def trained(self, sample):
        return self.tokenizer.decode(sample.tokens[sample.loss_mask()])


def contents(sample, role):
    return [message["content"] for message in json.loads(sample.messages) if message["role"] == role]


def stages(sample):
    return {stage.name: stage.status for stage in summary_of(sample.episode).stages}
