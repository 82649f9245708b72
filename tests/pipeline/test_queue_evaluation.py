"""Evaluations, as the queue's callers see them."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from rollbook.display import Progress, status_text
from rollbook.pipeline import journal, metrics
from rollbook.pipeline.accounts import Accounts
from rollbook.pipeline.coordinator import coordinate
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Origin
from rollbook.schemas.records import Cursor, Evaluation, Policy, Prompt, Schedule, Scoring
from tests.support.fakes import MemoryLog
from tests.support.queues import fates, lease, prompts, result, version
from tests.support.runs import manifest


class Rig:
    def __init__(self, store):
        self.store, self.log, self.stack, self.cursor = store, MemoryLog(), AsyncExitStack(), Cursor()

    async def start(self, sets=("a",), every=None, first=0, **policy):
        schedule = Schedule(sets, every, first, Scoring((1, 2)))
        self.policy = Policy(**{"groups": 1, "steps": 2, "max_staleness": 2, "evaluation": schedule} | policy)
        return await self.restart()

    async def restart(self):
        await self.stack.aclose()
        self.queue = await self.stack.enter_async_context(coordinate(self.log, self.store, self.policy))
        await self.queue.join_trainer("t")
        return self.queue

    async def begin(self, tasks=4, **policy):
        queue = await self.start(**policy)
        await queue.publish("t", version(0))
        await queue.submit("s", 0, prompts(tasks))
        return queue

    async def supply(self, size=2):
        due = await self.queue.evaluations_due()
        for name, step in due:
            await self.queue.evaluate(name, step, prompts(size))
        return due

    async def work(self, leases=None, rewards=(1.0, 0.0)):
        leases = await lease(self.queue) if leases is None else leases
        await self.queue.complete([replace(result(it, it.version), rewards=list(rewards)) for it in leases])

    async def step(self):
        if batch := await self.queue.batch("t", self.cursor):
            self.cursor = batch.cursor
            assert await self.queue.publish("t", version(batch.step))
        return batch

    def accounts(self):
        accounts = Accounts()
        for event in journal.events(self.log):
            accounts.apply(event)
        assert accounts.problems == []
        return accounts


@pytest.fixture
async def rig(store):
    rig = Rig(store)
    yield rig
    await rig.stack.aclose()


@pytest.mark.parametrize("staleness", [0, 3])
@pytest.mark.parametrize("seed", range(3))
async def test_each_evaluation_is_made_once_at_one_version_however_the_roles_are_killed(rig, seed, staleness):
    await rig.begin(40, sets=("a", "b"), every=3, groups=2, steps=7, max_staleness=staleness)
    dice, held, served, worker = random.Random(seed), [], {}, 0
    newest, computed = version(0), None  # `computed` is the step that the trainer has yet to publish

    async def publish(step):
        nonlocal newest
        if taken := await rig.queue.publish("t", offered := version(newest.id + 1, step)):
            newest = offered
        return taken

    for _ in range(5000):
        action = dice.choices(
            ["restart", "kill", "republish", "supply", "lease", "finish", "train"], [1, 1, 2] + [6] * 4
        )
        match action[0]:
            case "restart":
                await rig.restart()
            case "kill":
                worker += 1
                await rig.queue.release([it.claim for it in held], "its worker was killed")
                held = []
            case "republish":  # as a restarted trainer does on a GPU, whose bytes differ
                await publish(newest.step)
            case "supply":
                await rig.supply(size=3)
            case "lease":
                held += await lease(rig.queue, dice.randint(1, 3), f"w/{worker}")
            case "finish" if held:
                it = held.pop(dice.randrange(len(held)))
                await rig.queue.complete([replace(result(it, newest.step), rewards=[1.0, 0.0])])
            case "train" if computed:
                computed = None if await publish(computed) else computed
            case "train":
                if batch := await rig.queue.batch("t", rig.cursor):
                    rig.cursor, computed = batch.cursor, batch.step
        for it in held:
            if it.prompt.evaluation:  # an engine may serve any version from the lease's to the newest
                served.setdefault(it.claim.task.partition(":")[0], set()).update([(it.version, newest.id, newest.step)])
        if (status := await rig.queue.status()).stage == "finished":
            break
    assert status.stage == "finished"
    assert served.keys() == {f"eval-{name}-{step}" for name in "ab" for step in (0, 3, 6, 7)}
    for source, seen in served.items():
        [(oldest, latest, step)] = seen
        assert (oldest, step) == (latest, int(source.rpartition("-")[2]))
    accounts = rig.accounts()
    measured = Counter((it.fate, it.reason) for it in accounts.tasks.values() if it.task.startswith("eval-"))
    assert measured == {("filtered", f"evaluation of {n} at step {s}"): 3 for n in "ab" for s in (0, 3, 6, 7)}
    assert (status.fates, status.fates["trained"]) == (accounts.fates(), 14)
    assert sorted((it.name, it.step) for it in status.evaluations) == [("a", 0), ("a", 7), ("b", 0), ("b", 7)]


async def test_the_trainer_waits_for_an_evaluation_and_rollouts_go_on_beside_it(rig):
    queue = await rig.begin()
    await rig.work()
    assert await rig.step() is None
    assert (await queue.status()).waiting_for == "the producer to submit the evaluation of a at step 0"
    await rig.supply()
    first, second = await lease(queue)
    await rig.work([first])
    status = await queue.status()
    assert (status.stage, status.waiting_for) == ("evaluation", "the evaluation of a at step 0: 1 of 2 prompts done")
    assert await rig.step() is None
    await rig.work([second], rewards=(0.0, 0.0))
    assert [group.task for group in (await rig.step()).groups] == ["s:0"]
    assert (await queue.status()).evaluations == [Evaluation("a", 0, 0, 2, 0, 4, 0, 0.25, {1: 0.25, 2: 0.5})]


async def test_a_set_is_taken_once_by_a_full_queue_and_leased_first(rig):
    queue = await rig.begin(max_pending=2)
    for step in (1, 0, 0):
        await queue.evaluate("a", step, prompts(3))
    await queue.evaluate("unknown", 0, prompts(3))
    assert [it.claim.task for it in await lease(queue)] == ["eval-a-0:0", "eval-a-0:1", "eval-a-0:2", "s:0", "s:1"]


async def test_a_second_version_of_a_step_waits_for_the_evaluation_of_the_first(rig):
    queue = await rig.begin()
    await rig.supply()
    assert await queue.publish("t", version(0))  # a repeated call
    assert not await queue.publish("t", version(1, step=0))
    waiting = asyncio.create_task(queue.publish("t", version(1, step=0), wait=20))
    await rig.work()
    assert await waiting
    assert await queue.evaluations_due() == []


async def test_a_restarted_worker_s_evaluation_tasks_go_on_from_their_partials(rig):
    queue = await rig.begin(0)
    await rig.supply(size=3)
    _, begun = await lease(queue, 2)
    await queue.save([partial := result(begun, folder="partials")])
    await queue.join_worker("w/2")
    found = {it.claim.task: it.partial for it in await lease(await rig.restart(), 2, "w/2")}
    assert found == {"eval-a-0:0": [], "eval-a-0:1": [partial.group]}


async def test_prompts_that_die_are_counted_and_are_not_retried_on_other_weights(rig):
    queue = await rig.begin(1, max_attempts=1)
    await queue.evaluate("a", 0, [*prompts(2), Prompt(b"", refused="a.jsonl:3: too long")])
    first, second = await lease(queue, 2)
    await queue.release([first.claim], "the engine refused it", failed=True)
    await rig.work([second], rewards=(1.0, None))
    status = await queue.status()
    assert status.evaluations == [Evaluation("a", 0, 0, 3, 2, 2, 1, 1.0, {1: 1.0, 2: None})]
    expected = "pass@1 1.000  pass@2 -  3 prompts  (leaving out 2 dead prompts and 1 samples with no reward)"
    assert expected in status_text(status)
    await rig.work()
    assert await queue.batch("t", Cursor())
    assert await queue.retry() == []
    assert (await queue.status()).fates == rig.accounts().fates()


async def test_prompts_that_died_of_a_broken_reward_are_retried_at_the_same_version(rig):
    queue = await rig.begin(0, max_attempts=1)
    await rig.supply()
    await queue.release([it.claim for it in await lease(queue)], "no sample has a reward", failed=True)
    assert [(it.dead, it.reward) for it in (await queue.status()).evaluations] == [(2, None)]
    queue = await rig.restart()
    assert await queue.retry() == ["eval-a-0:0", "eval-a-0:1"]
    assert not await queue.publish("t", version(1, step=0))
    await rig.work()
    assert [(it.dead, it.reward) for it in (await queue.status()).evaluations] == [(0, 0.5)]


async def test_a_run_is_finished_only_once_its_last_step_is_evaluated(rig):
    queue = await rig.begin()
    await rig.supply()
    await rig.work()
    assert await rig.step() and await rig.supply() == [] and await rig.step()
    assert (await queue.status()).stage == "evaluation"
    assert await rig.supply() == [("a", 2)]
    await rig.work()
    assert (await queue.status()).stage == "finished"


async def test_a_run_whose_prompts_run_out_is_evaluated_at_the_step_it_reached(rig):
    queue = await rig.begin(1, steps=9)
    await rig.supply()
    await rig.work()
    await rig.step()
    asking = asyncio.create_task(queue.evaluations_due(wait=20))
    await asyncio.sleep(0)
    await queue.demand(exhausted=True)
    assert (await asking, await queue.starved()) == ([("a", 1)], False)
    await rig.supply()
    assert not await queue.starved()
    await rig.work()
    assert await queue.starved()


async def test_taking_a_set_out_of_the_config_withdraws_its_evaluation(rig):
    queue = await rig.begin(1)
    await rig.supply(size=3)
    done, held = await lease(queue, 2)
    await rig.work([done])
    queue = await rig.start(sets=())
    assert await queue.heartbeat([(held.claim, 0)]) == [held.claim]
    await rig.work()
    assert await rig.step()
    assert await fates(queue) == {"filtered": 3, "trained": 1}
    assert ((await queue.status()).evaluations, (await queue.status()).fates) == ([], rig.accounts().fates())


@pytest.mark.parametrize(("kind", "due"), [("fork", [("a", 2)]), ("replay", [])])
async def test_a_fork_is_evaluated_from_its_step_on_and_a_replay_never_waits(rig, kind, due):
    await rig.begin(sets=())
    await rig.work()
    for _ in range(2):
        rig.cursor = (await rig.queue.batch("t", rig.cursor)).cursor
    settings = {"evaluation.sets": ["a.jsonl"], "evaluation.every": 1, "train.steps": 2, "train.groups": 1}
    rig.policy = replace(manifest(settings), origin=Origin(kind, "parent", 2, 2, [])).policy()
    rig.cursor, queue = Cursor(), await rig.restart()
    for _ in range(2):
        assert await queue.evaluations_due() == []
        assert await rig.step()
    assert await queue.evaluations_due() == due
    assert (await queue.status()).stage == ("evaluation" if due else "finished")


async def test_training_tasks_cannot_pass_for_an_evaluation_s(rig):
    queue = await rig.begin()
    for source, offered in (("eval-a-0", prompts(1)), ("mine", prompts(1, evaluation="a"))):
        with pytest.raises(InputError, match=r"only evaluation\.sets"):
            await queue.submit(source, 0, offered)


async def test_a_result_is_printed_once_and_is_among_the_metrics(rig, capsys):
    queue = await rig.begin()
    progress = Progress()
    progress.begin(await queue.status())
    await rig.supply()
    await rig.work()
    await rig.step()
    for _ in range(2):
        progress.update(await queue.status(), await queue.versions())
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "evaluation a at step 0  reward 0.500  pass@1 0.500  pass@2 1.000  2 prompts"
    assert [line.split()[0] for line in lines] == ["evaluation", "step"]
    families = {family.name: family for family in metrics.of_run(await queue.status(), queue.committer)}
    found = {(it.labels["set"], it.labels["metric"]): it.value for it in families["rollbook_evaluation"].samples}
    assert {("a", "step"): 0, ("a", "pass@1"): 0.5, ("a", "pass@2"): 1.0}.items() <= found.items()
