"""Holds what was said, sampled and trained on against the journal that is left. It shares no rule with the product."""

import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np

from rollbook.pipeline import journal
from rollbook.schemas import events as e


class Made(NamedTuple):
    task: str
    index: int
    after: int | None  # the token before
    version: int
    time: float


def logprob_of(token):
    return -token / 64


def reward_of(tokens):
    return float(sum(tokens) % 5)


def learnt(digest, tasks):
    return zlib.crc32(f"{int(digest)} {tasks}".encode()) % (1 << 24)


def prompt_of(task):
    return [1, 2 + int(task.rpartition(":")[2])]


class Oracle:
    def __init__(self, world, disk, log, config):
        self._world, self._disk, self._log, self._config = world, disk, log, config
        self.made = []  # by token
        self._promises = {}  # a fact that a reply revealed, and how long the log then was
        self._batches, self._weights = {}, {}  # by step; by version

    def offered(self, name, arguments):
        """Bytes are synced before anything refers to them."""
        files = [it.group.pack for it in arguments.get("results") or arguments.get("partials") or ()]
        for file in arguments["version"].files() if name == "publish" else files:
            self._require(not self._disk.is_unsynced(file), f"{name} names {file}, which is not synced")

    def revealed(self, name, arguments, reply):
        facts = ()
        if name == "submit" and reply.count:
            facts = [("submitted", f"{arguments['source']}:{reply.count - 1}")]
        elif name == "lease":
            facts = [("leased", it.claim, arguments["worker"]) for it in reply]
        elif name == "complete":
            pairs = list(zip(arguments["results"], reply, strict=True))
            facts = [("accepted", it.group, it.lease, receipt.sequence) for it, receipt in pairs if receipt]
        elif name == "batch" and reply:
            facts = [("batched", reply.step, *reply.groups)]
        elif name == "publish" and reply:
            facts = [("published", arguments["version"].id, arguments["version"].hash)]
        elif name == "versions":
            facts = [("published", it.id, it.hash) for it in reply]
        elif name == "status":
            self._require(sum(reply.fates.values()) == reply.submitted, f"the fates do not add up: {reply}")
            self._require(reply.waiting_for, f"status does not say what the run is waiting for: {reply}")
        for fact in facts:
            self._promises.setdefault(fact, self._log.end())

    def served(self, version, weights):
        values = weights["w"].data.view(np.float32).tolist()
        known = self._weights.setdefault(version.id, (version.step, values))
        self._require(known == (version.step, values), f"version {version.id} names two sets of weights")

    def trained(self, step, groups):
        """Training sees the tokens that were sampled, and a step is always the same batch."""
        batch = {group.task: [token for it in group.samples for token in it.tokens.tolist()] for group in groups}
        self._require(self._batches.setdefault(step, batch) == batch, f"step {step} was trained on two batches")
        for group in groups:
            self._require(group.prompt_tokens.tolist() == prompt_of(group.task), f"{group.task} has another prompt")
            self._require(len(group.samples) == self._config.rollout.samples, f"{group.task} lacks samples")
            for index, sample in enumerate(group.samples):
                tokens = sample.tokens.tolist()
                versions = [span.version for span in sample.versions for _ in range(span.length)]
                stored = [(group.task, index, *pair) for pair in zip([None, *tokens], versions, strict=False)]
                self._require(
                    stored == [self.made[token][:4] for token in tokens]
                    and sample.logprobs.tolist() == [logprob_of(token) for token in tokens]
                    and sample.reward == (None if sample.error else reward_of(tokens)),
                    f"sample {index} of {group.task} is not what was sampled and scored",
                )

    def conclude(self, fates):
        """`fates` are the product's own counts."""
        history = _History(self._require)
        for entry in journal.read(self._log):
            for event in entry.events:
                history.apply(event, entry.after.offset, self._log.times[entry.after.offset - 1])
        for fact, length in self._promises.items():
            self._require(fact in history.facts, f"a reply told of {fact}, which the journal does not hold")
            self._require(history.facts.get(fact, 0) <= length, f"a reply told of {fact} before its commit")
        self._require(+Counter(fates) == Counter(history.fates.values()), f"{fates} are not the journal's fates")
        self._check_training(history)

    def _check_training(self, history):
        train, digests = self._config.train, [0]
        self._require(len(history.batches) == train.steps, f"the run ended after {len(history.batches)} batches")
        for step, tasks in enumerate(history.batches, 1):
            digests.append(learnt(digests[-1], tasks))
            batch = self._batches.get(step, {})
            self._require(list(batch) == tasks, f"step {step} was not trained on its recorded batch")
            for task, tokens in batch.items():
                lag = step - 1 - min(history.steps[self.made[token].version] for token in tokens)
                self._require(0 <= lag <= train.max_staleness, f"{task} was trained on with a lag of {lag}")
                began, saved = history.resumed.get(task, (0, 0))
                kept = sum(self.made[token].time <= began for token in tokens)
                self._require(kept >= saved, f"{task} had {saved} saved tokens, and only {kept} were used")
        self._require(history.steps[-1:] == [train.steps], "the last step was not published")
        for id, (step, values) in self._weights.items():
            self._require(digests[step : step + 1] == values[:1], f"version {id} did not learn each batch once")

    def _require(self, condition, otherwise):
        if not condition:
            self._world.violate(otherwise)


class _History:
    def __init__(self, require):
        self._require = require
        self.facts, self.fates, self.batches, self.steps = {}, {}, [], []
        self.resumed = {}  # when each task was last leased, and how many tokens had been saved by then
        self._leases, self._saved, self._groups = {}, {}, {}

    def apply(self, event, length, time):
        facts = []
        match event:
            case e.Submitted(source, start, prompts):
                for task in (f"{source}:{start + offset}" for offset in range(len(prompts))):
                    self._move(task, None, "pending")
                    facts.append(("submitted", task))
            case e.Leased(worker, _, claims):
                for claim in claims:
                    self._move(claim.task, "pending", "leased")
                    self._leases[claim.task] = claim.number
                    self.resumed[claim.task] = time, sum(self._saved.get(claim.task, ()))
                    facts.append(("leased", claim, worker))
            case e.Saved(result):
                self._move(result.group.task, "leased", "leased", result.lease)
                parts = self._saved.setdefault(result.group.task, [])
                self._require(sum(parts[result.part :]) < result.group.tokens, f"{result.group.task} lost saved tokens")
                parts[result.part :] = [result.group.tokens]
            case e.Released(claim) | e.Died(claim):
                self._move(claim.task, "leased", "dead" if isinstance(event, e.Died) else "pending", claim.number)
            case e.Retried(tasks):
                for task in tasks:
                    self._move(task, "dead", "pending")
                    self._saved.pop(task, None)  # they may be too old by now
            case e.Accepted(sequence, result):
                self._move(result.group.task, "leased", "filtered" if result.filtered else "ready", result.lease)
                self._groups[result.group.task] = result.group
                facts.append(("accepted", result.group, result.lease, sequence))
            case e.Withdrawn(tasks):
                for task in tasks:
                    self._move(task, "pending", "filtered")
            case e.Dropped(task):
                self._move(task, "ready", "stale")
            case e.Batched(step, groups):
                for group in groups:
                    self._move(group.task, "ready", "trained")
                    self._require(group == self._groups.get(group.task), f"step {step} has a group never accepted")
                self.batches.append([group.task for group in groups])
                facts.append(("batched", len(self.batches), *groups))
            case e.Published(version):
                facts.append(("published", len(self.steps), version.hash))
                self.steps.append(version.step)
        self.facts.update(dict.fromkeys(facts, length))

    def _move(self, task, before, after, lease=None):
        self._require(self.fates.get(task) == before, f"{task} became {after} while it was {self.fates.get(task)}")
        self._require(lease in (None, self._leases.get(task)), f"{task} became {after} under a lease that had ended")
        self.fates[task] = after
