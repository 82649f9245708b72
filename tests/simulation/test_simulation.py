import os
import stat
from collections import Counter
from unittest.mock import patch

import pytest

from rollbook.infra import store
from rollbook.pipeline import journal, rules
from rollbook.pipeline.committer import Committer
from tests.simulation.faults import MESSAGE_FAULTS, PROCESS_FAULTS
from tests.simulation.schedule import simulator


@pytest.fixture
def simulate():
    with simulator() as it:
        yield it.run


def finds(simulate, words):
    return any(words in violation for seed in range(1000) for violation in simulate(seed).violations)


@pytest.mark.slow
def test_the_guarantees_hold_under_every_kind_of_fault(simulate):
    fired, struck = Counter(), Counter()
    for outcome in map(simulate, range(300)):
        assert not outcome.violations, outcome.failure()
        fired.update(outcome.fired)
        struck.update(outcome.struck)
    assert fired.keys() >= {*MESSAGE_FAULTS, *PROCESS_FAULTS, "fenced coordinator", "fenced trainer"}
    assert len(struck) > 30


def test_a_seed_gives_the_same_trace_again(simulate):
    traces = [simulate(seed).trace for seed in range(10)]
    assert traces == [simulate(seed).trace for seed in reversed(range(10))][::-1]
    assert len({tuple(trace) for trace in traces}) == 10


class Without:
    """The `os` module, less the syncing of files or of folders."""

    def __init__(self, folders):
        self._folders = folders

    def __getattr__(self, name):
        return getattr(os, name)

    def fsync(self, descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) != self._folders:
            os.fsync(descriptor)


@pytest.mark.parametrize("folders", [False, True])
def test_a_commit_of_a_file_that_was_not_synced_is_caught(simulate, monkeypatch, folders):
    monkeypatch.setattr(store, "os", Without(folders))
    assert finds(simulate, "which is not synced")


def test_a_reply_that_does_not_wait_for_its_commit_is_caught(simulate, monkeypatch):
    async def at_once(self, **_):
        pass

    monkeypatch.setattr(Committer, "durable", at_once)
    assert finds(simulate, "before its commit")


def test_a_result_that_is_accepted_without_the_lease_check_is_caught(simulate, monkeypatch):
    complete = rules.complete

    def careless(state, result):
        task = state.ledger.tasks.get(result.group.task)
        with patch.object(state, "holder", lambda claim: task if task and task.fate == "leased" else None):
            return complete(state, result)

    monkeypatch.setattr(rules, "complete", careless)
    assert finds(simulate, "under a lease that had ended")


def test_a_writer_that_does_not_look_into_the_gap_before_its_record_is_caught(simulate, monkeypatch):
    commit = journal.Writer.commit

    def careless(self, events):
        with patch.object(self, "confirm", lambda: None):
            return commit(self, events)

    monkeypatch.setattr(journal.Writer, "commit", careless)
    assert finds(simulate, "which the journal does not hold")
