"""Everything that the commands read, at a given scale: a project's files, a filled run, slime's dumps and weights."""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import rollbook
from rollbook.consumers.models.conversion import from_torch
from rollbook.infra.store import FileStore
from rollbook.pipeline import texts
from rollbook.pipeline.weights import chain, tensors
from rollbook.schemas.records import Cursor, Metrics, Prompt, pack_tokens
from rollbook.schemas.samples import Group, MaskSpan, Sample, VersionSpan

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.models import VOCABULARY, make_model, weights_of

# At scale 1, which has one step and one dump.
PROMPTS, ANSWERS, SUBMITTED, WEIGHTS = 1000, 200, 100, 250_000
GROUPS, DEAD, SAMPLES, TOKENS, DUMPED = 60, 10, 4, 64, 32
_PACK_GROUPS = 20
_CONFIG = """
model = "../model"
prompts.path = "prompts.jsonl"
rollout = {{samples = 4, max_new_tokens = 8}}
reward.name = "scoring.py:odd"
train = {{steps = {steps}, groups = 2, learning_rate = 1e-3}}
"""
_REWARD = "def odd(tokens):\n    return sum(token % 2 for token in tokens) / len(tokens)\n"


def build(folder: Path, scale: int) -> Path:
    transformers.logging.disable_progress_bar()
    if not (model := folder.parent / "model").exists():
        make_model(model)
    folder.mkdir()
    (folder / "config.toml").write_text(_CONFIG.format(steps=scale))
    (folder / "scoring.py").write_text(_REWARD)
    _write_lines(folder / "prompts.jsonl", rows(PROMPTS * scale))
    answers = [{"response": f"So the answer is {n - n % 2}.", "label": n} for n in range(ANSWERS * scale)]
    _write_lines(folder / "answers.jsonl", answers)
    for step, name in enumerate(("old", "new")):
        named = {key: from_torch(tensor) for key, tensor in weights(scale, step).items()}
        FileStore(folder).put(f"{name}/model.safetensors", tensors.serialise(named, {"format": "pt"}))
    (folder / "dumps").mkdir()
    for step in range(scale):
        torch.save({"samples": list(map(_dumped, range(DUMPED)))}, folder / "dumps" / f"{step}.pt")
    settings = {"model": model, "train.steps": scale + 1, "train.groups": GROUPS}
    settings |= {"rollout.samples": SAMPLES, "queue.max_attempts": 1}
    asyncio.run(_fill(rollbook.create(folder / "filled", settings=settings), model, scale))
    return folder


def rows(count: int) -> list[dict]:
    return [{"prompt": f"What is {n} + 7?", "label": n + 7} for n in range(count)]


def weights(scale: int, step: int) -> dict[str, torch.Tensor]:
    """A step changes one in fifty."""
    values = (torch.randn(WEIGHTS, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
    values.view(torch.int16)[::50] += step
    return {f"layers.{layer}.weight": values.roll(layer) for layer in range(scale)}


def prompts(first: int, count: int) -> list[Prompt]:
    contents = [json.dumps(f"What is {n} + 7?") for n in range(first, first + count)]
    return [Prompt(pack_tokens(list(text.encode())), text, "7") for text in contents]


def group(lease, step: int, decoder: texts.Decoder | None = None) -> Group:
    rng, samples = np.random.default_rng(lease.claim.number), []
    spans = [VersionSpan(step, step, TOKENS)], [MaskSpan(True, TOKENS)]
    for index, tokens in enumerate(rng.integers(2, VOCABULARY, (SAMPLES, TOKENS), np.int32)):
        text = decoder.text(tokens) if decoder else ""
        samples.append(Sample(index, index, tokens, -rng.random(TOKENS, np.float32), *spans, "stop", index % 2, text))
    prompt = lease.prompt
    return Group(lease.claim.task, np.array(prompt.tokens, np.int32), samples, prompt.content, prompt.label)


async def _fill(run, model: Path, steps: int) -> None:
    """Through the real queue, with real versions and some dead tasks, and with no engine."""
    store, named, cursor = run.folder.store, weights_of(model), Cursor()
    writer, decoder = chain.Writer(store, run.config.weights, []), texts.decoder(store)
    metrics = Metrics(0.5, 0, 0.1, 0.01, 1e-4, 1.0, GROUPS * SAMPLES, GROUPS * SAMPLES * TOKENS, 5.0)
    async with run.queue() as queue:
        await queue.join_trainer("t")
        await queue.publish("t", writer.write(named, 0))
        for step in range(steps):
            first = step * (DEAD + GROUPS)
            await queue.submit("made", first, prompts(first, DEAD + GROUPS))
            doomed = await queue.lease("w/1", f"doomed-{step}", DEAD)
            await queue.release([lease.claim for lease in doomed], "it failed", failed=True)
            for start in range(0, GROUPS, _PACK_GROUPS):
                leases = await queue.lease("w/1", f"{step}-{start}", _PACK_GROUPS)
                await queue.complete(run.write_pack(leases, [group(lease, step, decoder) for lease in leases]))
            cursor = (await queue.batch("t", cursor)).cursor
            named = tensors.copy(named)
            for tensor in named.values():
                tensor.data[2 * (step % 50) :: 100] ^= 1
            await queue.publish("t", writer.write(named, step + 1, metrics))


def _dumped(number: int) -> dict:
    return {
        "group_index": number // SAMPLES,
        "prompt": "What is 7 + 5?",
        "tokens": list(range(8 + TOKENS)),
        "response": "12",
        "response_length": TOKENS,
        "rollout_log_probs": [-0.5] * TOKENS,
        "reward": number % 2,
    }


def _write_lines(path: Path, values: list[dict]) -> None:
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
