"""Random calls, repeats, expiries and crashes, held against what the callers were told.

1. What was acknowledged is there after any crash.
2. Each task has one fate, and the counts add up.
3. An accepted group is never lost, changed, leased again or trained twice.
4. An evaluation is submitted once, is never trained on, and ends before its version is replaced.
"""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from rollbook.infra.store import FileStore
from rollbook.pipeline import committer, journal, state
from rollbook.pipeline.accounts import Accounts
from rollbook.pipeline.coordinator import coordinate
from rollbook.schemas.errors import UnavailableError
from rollbook.schemas.records import Cursor, Policy, Schedule
from tests.support.fakes import MemoryLog
from tests.support.queues import Clock, prompts, result, version

# A call's record may be lost, or stored with its reply lost. Either way the coordinator dies and the call is repeated.
crashes = st.sampled_from([None, None, None, "before_append", "after_append"])
picks = st.integers(0, 5)


class QueueMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner, self.stack, self.folder = asyncio.Runner(), AsyncExitStack(), tempfile.TemporaryDirectory()
        self.patches = [
            mock.patch.object(committer, "SNAPSHOT_BYTES", 200),
            mock.patch.object(state, "RECENT_RECEIPTS", 2),
        ]
        for patch in self.patches:
            patch.start()
        self.log, self.clock = MemoryLog(), Clock()
        self.submitted = self.requests = 0
        self.evaluated = set()
        self.leases, self.newest_lease, self.accepted, self.batches = [], {}, {}, []

    def teardown(self):
        self.runner.run(self.stack.aclose())
        self.runner.close()
        self.folder.cleanup()
        for patch in self.patches:
            patch.stop()

    def call(self, method, *arguments, crash=None):
        def power_cut():
            raise OSError("power cut")

        if crash:
            setattr(self.log, crash, power_cut)
        try:
            return self.runner.run(getattr(self.queue, method)(*arguments))
        except UnavailableError:
            assert crash
        finally:
            self.log.before_append = self.log.after_append = lambda: None
        self.restart()
        return self.call(method, *arguments)

    def recent(self, pick):
        return self.leases[-1 - pick % len(self.leases)]

    @initialize(
        groups=st.integers(1, 3),
        staleness=st.sampled_from([None, 0, 1, 2]),
        drop=st.booleans(),
        schedule=st.sampled_from([Schedule(), Schedule(("a",), 1), Schedule(("a", "b"), 1, first=1)]),
    )
    def start(self, groups, staleness, drop, schedule):
        self.policy = Policy(
            groups=groups, max_staleness=staleness, drop_stale=drop, max_attempts=2, max_filtered=3, evaluation=schedule
        )
        self.restart()
        self.call("join_trainer", "t")
        self.call("publish", "t", version(0))
        self.submit(6, 0, None)

    @rule()
    def restart(self):
        self.runner.run(self.stack.aclose())
        running = coordinate(self.log, FileStore(Path(self.folder.name)), self.policy, self.clock)
        self.queue = self.runner.run(self.stack.enter_async_context(running))

    @rule(count=st.integers(1, 4), overlap=st.integers(0, 2), crash=crashes)
    def submit(self, count, overlap, crash):
        start = max(0, self.submitted - overlap)
        self.submitted = max(self.submitted, start + count)
        source = self.call("submit", "s", start, prompts(count, start), str(start + count), crash=crash)
        assert (source.count, source.cursor) == (self.submitted, str(self.submitted))

    @precondition(lambda self: self.policy.evaluation.sets)
    @rule(crash=crashes)
    def evaluate(self, crash):
        for name, step in self.call("evaluations_due"):
            assert (name, step) not in self.evaluated and step == len(self.batches)
            self.call("evaluate", name, step, prompts(1), crash=crash)
            self.evaluated.add((name, step))

    @rule(limit=st.integers(1, 4), crash=crashes)
    def lease(self, limit, crash):
        self.requests += 1
        for lease in self.call("lease", "w/1", str(self.requests), limit, crash=crash):
            assert lease.claim.task not in self.accepted
            assert all(lease.claim.number > earlier.claim.number for earlier in self.leases)
            self.leases.append(lease)
            self.newest_lease[lease.claim.task] = lease

    @precondition(lambda self: self.leases)
    @rule(chosen=st.lists(picks, min_size=1, max_size=4), filtered=st.sampled_from([None, None, "why"]), crash=crashes)
    def complete(self, chosen, filtered, crash):
        leases = [self.recent(pick) for pick in chosen]
        results = [replace(result(lease, lease.version, filtered=filtered), rewards=[1.0]) for lease in leases]
        for lease, offered, receipt in zip(leases, results, self.call("complete", results, crash=crash), strict=True):
            task = lease.claim.task
            if task in self.accepted:
                first = self.accepted[task][0]
                assert receipt == (first if first.lease == lease.claim.number else None)
            elif receipt:
                assert lease is self.newest_lease[task]
                assert not lease.prompt.evaluation or task.endswith(f"-{len(self.batches)}:0")
                self.accepted[task] = (receipt, offered.group)

    @precondition(lambda self: self.leases)
    @rule(pick=picks, tokens=st.integers(1, 4), crash=crashes)
    def save(self, pick, tokens, crash):
        lease = self.recent(pick)
        self.call("save", [result(lease, lease.version, tokens, "partials")], crash=crash)

    @precondition(lambda self: self.leases)
    @rule(pick=picks, failed=st.booleans(), crash=crashes)
    def release(self, pick, failed, crash):
        self.call("release", [self.recent(pick).claim], "given back", failed, crash=crash)

    @rule(seconds=st.sampled_from([20, 40]))
    def wait(self, seconds):
        async def expire():
            self.queue.expire()

        self.clock.now += seconds
        self.runner.run(expire())

    @rule(crash=crashes)
    def retry(self, crash):
        self.call("retry", crash=crash)

    @rule(crash=crashes)
    def train(self, crash):
        batch = self.call("batch", "t", self.batches[-1].cursor if self.batches else Cursor(), crash=crash)
        if batch:
            assert len(batch.groups) == self.policy.groups
            assert all(group.task.startswith("s:") for group in batch.groups)
            assert all(self.accepted[group.task][1] == group for group in batch.groups)
            if self.policy.max_staleness is not None:
                assert all(batch.step - 1 - group.since <= self.policy.max_staleness for group in batch.groups)
            self.batches.append(batch)
            self.call("publish", "t", version(batch.step), crash=crash)

    @precondition(lambda self: self.batches)
    @rule(pick=picks)
    def retrain(self, pick):
        index = pick % len(self.batches)
        again = self.call("batch", "t", self.batches[index - 1].cursor if index else Cursor())
        assert again.groups == self.batches[index].groups

    @invariant()
    def every_task_has_one_fate_and_every_accepted_group_is_there(self):
        status = self.call("status")
        accounts = Accounts()
        for event in journal.events(self.log):
            accounts.apply(event)
        assert accounts.problems == []
        assert status.fates == accounts.fates()
        assert sum(status.fates.values()) == status.submitted == self.submitted + len(self.evaluated)
        assert sum(status.fates[fate] for fate in ("ready", "trained", "filtered", "stale")) == len(self.accepted)
        trained = [group.task for batch in self.batches for group in batch.groups]
        assert len(trained) == len(set(trained)) == status.fates["trained"]
        in_order = sorted(self.accepted.values(), key=lambda entry: entry[0].sequence)
        assert self.call("read", Cursor(), 1000).groups == [group for _, group in in_order]


TestQueueMachine = QueueMachine.TestCase
TestQueueMachine.settings = settings(max_examples=120, stateful_step_count=60)
