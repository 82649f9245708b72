"""Learners, batches, and runs whose groups are all there before a trainer starts."""

import asyncio
import random
from functools import cache

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from rollbook.consumers.models import source
from rollbook.consumers.models.conversion import from_torch
from rollbook.consumers.trainer.learner import Learner
from rollbook.consumers.trainer.ranks import ALONE
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.pipeline import packs
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.folder import RunFolder
from rollbook.run import Run
from rollbook.schemas.config import parse_config
from rollbook.schemas.manifest import FORMAT, Manifest
from rollbook.schemas.records import Policy, Prompt, Result, pack_tokens
from rollbook.schemas.samples import MaskSpan
from tests.support.models import weights_of
from tests.support.queues import group, lease, sample


def config(temperature=0.7, **train):
    train = {"learning_rate": 1e-3, "precision": "float32"} | train
    settings = {"model": "m", "rollout.temperature": temperature, "rollout.max_new_tokens": 10, "rollout.samples": 3}
    return parse_config(settings | {f"train.{key}": value for key, value in train.items()})


def learner(folder, /, device="cpu", ranks=ALONE, **settings):
    return Learner(folder, weights_of(folder), config(**settings), torch.device(device), ranks)


def published(learner):
    tensors, dtypes = learner.weights()
    return {name: from_torch(tensor.to(dtypes[name])) for name, tensor in tensors.items()}


def gradients(learner):
    return {name: master.grad.cpu() for name, master in learner._masters.items()}


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def plain_logprobs(model, prompt, tokens, temperature=0.7):
    """From transformers alone, with no batch, no padding and no cache."""
    logits = model(input_ids=torch.tensor([[*prompt, *tokens]])).logits[0, -len(tokens) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), list(tokens)]


@cache
@torch.no_grad()
def batch(folder, seed=0, temperature=0.7):
    """Off-policy enough for some tokens to be clipped, with a masked span and a group that has no advantage."""
    rng, model, groups = random.Random(seed), plain_model(folder), []
    for rewards in ([1, 0, 0], [1, 1, 1], [0.2, 0.9, 0.4]):
        prompt, samples = rng.choices(range(258), k=rng.randint(1, 9)), []
        for index, reward in enumerate(rewards):
            tokens = rng.choices(range(258), k=1 + 3 * index)
            exact = plain_logprobs(model, prompt, tokens, temperature).tolist()
            mask = [MaskSpan(False, 2), MaskSpan(True, 5)] if index == 2 else None
            samples.append(
                sample(index, tokens, reward, logprobs=[it + rng.uniform(-0.4, 0.4) for it in exact], mask=mask)
            )
        groups.append(group("t", prompt, samples))
    return groups


def textbook_gradient(folder, groups):
    """GRPO's loss and gradient."""
    model, terms = plain_model(folder), []
    for it in groups:
        rewards = torch.tensor([float(s.reward) for s in it.samples])
        for s, advantage in zip(it.samples, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            ratio = (plain_logprobs(model, it.prompt_tokens, s.tokens) - torch.tensor(s.logprobs)).exp()
            terms.append(-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)[s.loss_mask()])
    return backward(model, torch.cat(terms).mean())


def backward(model, loss):
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_gradients(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def stocked_run(path, model, steps, **train):
    """A stopped run with the groups of `batch(model, step)` ready for each step."""
    folder = RunFolder(path)
    folder.model.mkdir(parents=True)
    settings = replace(config(steps=steps, groups=3, max_staleness=steps, **train), model=str(model))
    SqliteLog.create(folder.journal)
    folder.write_manifest(Manifest(FORMAT, path.name, settings, source.adopt(model, folder.model), None, False))

    async def stock():
        with folder.log(write=True) as log:
            async with coordinate(log, folder.store, Policy()) as queue:
                made = [it for step in range(1, steps + 1) for it in batch(model, step)]
                await queue.submit("test", 0, [Prompt(pack_tokens(it.prompt_tokens.tolist())) for it in made])
                leases = await lease(queue)
                groups = [replace(it, task=own.claim.task) for it, own in zip(made, leases, strict=True)]
                refs = packs.write(folder.store, groups)
                await queue.complete([Result(it.claim.number, ref) for it, ref in zip(leases, refs, strict=True)])

    asyncio.run(stock())
    return Run(path)
