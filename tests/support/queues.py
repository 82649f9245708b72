"""Short ways to drive a queue."""

import asyncio
import itertools

import numpy as np

from rollbook.pipeline import packs
from rollbook.schemas.records import GroupRef, Prompt, Result, Stored, Version, pack_tokens
from rollbook.schemas.samples import Group, MaskSpan, Sample, VersionSpan

_requests = itertools.count()


def prompts(count, start=0, **fields):
    return [Prompt(pack_tokens([1, 2 + number % 200]), **fields) for number in range(start, start + count)]


def version(id, step=None):
    return Version(id, id if step is None else step, f"hash-{id}", 100, Stored(f"anchor-{id}", 100), None)


def result(lease, since=0, tokens=5, folder="packs", filtered=None):
    ref = GroupRef(lease.claim.task, f"{folder}/{lease.claim.number}-{tokens}", "hash", 0, tokens, since)
    return Result(lease.claim.number, ref, filtered)


def sample(index=0, tokens=(5, 6, 7), reward=1.0, version=0, logprobs=None, mask=None, finish_reason="stop"):
    logprobs = np.array([-0.5] * len(tokens) if logprobs is None else logprobs, np.float32)
    spans, mask = [VersionSpan(version, version, len(tokens))], mask or [MaskSpan(True, len(tokens))]
    return Sample(index, index, np.array(tokens, np.int32), logprobs, spans, mask, finish_reason, reward, "text")


def group(task="t:0", prompt=(1, 2), samples=None):
    return Group(task, np.array(prompt, np.int32), samples or [sample(0), sample(1, (8,), 0.0)])


async def lease(queue, limit=1000, worker="w/1", wait=0):
    return await queue.lease(worker, f"request-{next(_requests)}", limit, wait)


async def finish(queue, store, leases):
    """Complete the leases with real packs of two samples."""
    samples = [[sample(0, version=it.version), sample(1, (8,), 0.0, it.version)] for it in leases]
    groups = [group(it.claim.task, it.prompt.tokens, pair) for it, pair in zip(leases, samples, strict=True)]
    refs = packs.write(store, groups)
    return await queue.complete([Result(it.claim.number, ref) for it, ref in zip(leases, refs, strict=True)])


async def fates(queue):
    return {fate: count for fate, count in (await queue.status()).fates.items() if count}


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while True:
            found = condition()
            if found := await found if asyncio.iscoroutine(found) else found:
                return found
            await asyncio.sleep(0.005)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now
