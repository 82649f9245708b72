"""An engine, a reward and a learner that cost next to nothing, and whose every output the oracle can trace."""

import asyncio

import numpy as np
import torch
from msgspec.structs import replace

from rollbook.consumers.engines.engine import Piece
from rollbook.consumers.rollout.drafts import Draft
from rollbook.consumers.rollout.work import Part
from rollbook.pipeline.weights.tensors import Tensor
from rollbook.schemas.errors import UnavailableError
from rollbook.schemas.records import Metrics
from tests.simulation.oracle import Made, learnt, logprob_of, reward_of

_METRICS = Metrics(0.0, 0.0, None, None, None, None, 0, 0, 0.0)


class Engine:
    """Each token is a new number, so one that is made again, moved or relabelled is told from the first."""

    def __init__(self, world, faults, oracle):
        self._world, self._faults, self._made = world, faults, oracle.made
        self.process = self.version = None

    async def generate(self, request):
        random, process = self._world.random, self.process
        last = {draw.index: draw.tokens[-1] if draw.tokens else None for draw in request.draws}
        left = {draw.index: draw.max_new_tokens for draw in request.draws}
        pace = random.choice([0.005, 0.02, 0.06]) if request.affinity else 0.001
        while left:
            await asyncio.sleep(pace)
            if not process or process.dead or process is not self.process:
                raise UnavailableError("no engine is running")
            if process.thaws > self._world.now or self.version.id < request.min_version:
                pace = 0.02
                continue
            pieces = []
            for index in list(left):
                if self._faults.strikes("engine error"):
                    pieces.append(Piece(index, [], [], self.version.id, self.version.step, error="a made-up fault"))
                    del left[index]
                    continue
                token = len(self._made)
                self._made.append(Made(request.affinity, index, last[index], self.version.id, self._world.now))
                last[index], left[index] = token, left[index] - 1
                reason = "length" if not left[index] else "stop" if random.random() < 0.1 else None
                pieces.append(Piece(index, [token], [logprob_of(token)], self.version.id, self.version.step, reason))
                if reason:
                    del left[index]
            yield pieces


class Instalments:
    """Implements `Work` as episodes do: each sample that is finished is saved as one more part."""

    def __init__(self, assignment):
        self._assignment, self._parts = assignment, len(assignment.saved)
        self._samples = [sample for part in assignment.saved for sample in part.samples]
        self._saved = len(self._samples)

    async def finish(self):
        it, prompt = self._assignment, self._assignment.lease.prompt.tokens
        while len(self._samples) < it.sampling.samples:
            draft = Draft(len(self._samples), 0, it.sampling.max_new_tokens, len(prompt))
            await it.generator.finish(it.lease, prompt, [draft], it.alive)
            self._samples.append(draft.sample())
            it.save()
        return it.group(_numbered(self._samples))

    def take_unsaved(self):
        if not (unsaved := self._samples[self._saved :]):
            return None
        self._parts, self._saved = self._parts + 1, len(self._samples)
        return Part(self._parts - 1, self._assignment.group(_numbered(unsaved)))


def _numbered(samples):
    return [replace(sample, index=index) for index, sample in enumerate(samples)]


class Judge:
    """The scorer and the selector."""

    def __init__(self, world, faults, filtered):
        self._random, self._faults, self._filtered = world.random, faults, filtered

    async def score(self, group, limit, watch):
        await asyncio.sleep(self._random.random() * 0.01)
        samples = [
            replace(it, error="a made-up fault")
            if self._faults.strikes("reward error")
            else replace(it, reward=reward_of(it.tokens))
            for it in group.samples
        ]
        return replace(group, samples=samples)

    async def select(self, group, watch):
        return group, "a made-up reason" if self._random.random() < self._filtered else None


class Learner:
    """Its first weight is a digest of all that it has trained on. The second differs each time, if it is `noisy`."""

    def __init__(self, world, oracle, noisy, model, weights, *_):
        self._world, self._oracle, self._noisy = world, oracle, noisy
        self.restore(weights)

    def step(self, groups, number):
        self._oracle.trained(number, groups)
        self._world.sleep(self._world.random.random() * 0.03)
        self._values[0] = learnt(self._values[0], [group.task for group in groups])
        self._values[1] = self._world.random.random() if self._noisy else number
        return _METRICS

    def weights(self):
        return {"w": torch.from_numpy(self._values)}, None

    def state(self):
        return {"w": Tensor("F32", self._values.shape, self._values.view(np.uint8))}

    def restore(self, state):
        self._values = state["w"].data.view(np.float32).copy()

    def wanted_rows(self, name, count):
        return slice(None)

    def configure(self, config):
        pass


def first_weights(*_):
    return {"w": torch.zeros(2)}
