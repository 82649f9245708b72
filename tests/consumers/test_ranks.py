"""Two real ranks on the CPU, with FSDP2 over gloo, against one."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import rollbook
from rollbook.consumers.models import loading
from rollbook.consumers.models.conversion import to_torch
from rollbook.consumers.trainer import loop
from rollbook.consumers.trainer.ranks import ALONE
from rollbook.infra.processes import Child
from rollbook.infra.store import FileStore
from rollbook.pipeline import checkpoints
from rollbook.pipeline.weights import tensors
from rollbook.pipeline.weights.hashing import digest
from rollbook.schemas.config.train import RENDEZVOUS
from rollbook.schemas.records import Cursor
from tests.support.models import make_model, weights_of
from tests.support.sharded_rank import CASES, batches
from tests.support.training import batch, gradients, learner, plain_model, published, stocked_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The ranks go on from a checkpoint of step 1 that one rank saved."""
    folder = tmp_path_factory.mktemp("ranks")
    for kind in {kind for kind, _ in CASES.values()}:
        make_model(folder / kind, kind)
    for case, (kind, settings) in CASES.items():
        trained = learner(folder / kind, **settings)
        trained.step(batch(folder / kind, 1), 1)
        loop.save(trained, FileStore(folder / case), ALONE, Cursor(1), 9)
    stocked_run(folder / "run", folder / "mixtral", 1)
    world = {RENDEZVOUS: str(folder / "meet"), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    world["PYTHONPATH"] = str(Path(__file__).parents[2])
    with ExitStack() as stack:
        children = []
        for rank in "01":
            command = [sys.executable, "-m", "tests.support.sharded_rank", str(folder)]
            children.append(Child(command, environment=world | {"RANK": rank, "LOCAL_RANK": rank}))
            stack.callback(children[-1].kill)
        assert [child.wait(120) for child in children] == [0, 0]
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradients_of_one_and_each_goes_on_from_the_other_s_checkpoint(folder, case):
    (kind, settings), store = CASES[case], FileStore(folder / case)
    rounding = 3e-2 if case == "bfloat16" else 1e-5  # as a share of the gradient's norm
    trained = learner(folder / kind, **settings)
    for step, groups in enumerate(batches(folder / kind), 2):
        trained.restore(checkpoints.read(store, step - 1)[0])
        loss = trained.step(groups, step).loss
        (first, said), (second, _) = (tensors.parse(store.get(f"gradient-{step}-{rank}"), "") for rank in (0, 1))
        found = torch.cat([to_torch(part[name]).flatten() for name in gradients(trained) for part in (first, second)])
        expected = torch.cat([it.flatten() for it in gradients(trained).values()])
        assert (found - expected).norm() < rounding * expected.norm()
        assert float(said["loss"]) == pytest.approx(loss, abs=rounding)
        assert len(checkpoints.files(store, step)) == 2
        theirs = checkpoints.read(store, step)[0]
        for kind_of_state in ("master/", "exp_avg/", "exp_avg_sq/", "step/"):
            own = {name: it for name, it in trained.state().items() if name.startswith(kind_of_state)}
            one, two = (torch.cat([to_torch(state[name]).flatten() for name in own]) for state in (own, theirs))
            assert (one - two).norm() < 10 * rounding * one.norm()
    trained.restore(theirs)
    assert digest(tensors.parse(store.get("published-0"), "")[0]) == digest(published(trained))


def test_a_user_s_sharded_trainer_publishes_whole_weights_under_the_checkpoint_s_names(folder):
    run, model = rollbook.open(folder / "run"), plain_model(folder / "mixtral")
    assert run.published()[0].hash == digest(weights_of(folder / "mixtral"))
    with run.trainer() as trainer:
        [share] = trainer.dataset()
        found = {name: to_torch(tensor) for name, tensor in trainer.published().items()}
    [it] = share.micro_batches
    (-(it.score(model(**it.inputs).logits) * it.advantages).sum() / share.tokens).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close(found, loading.export(model), atol=2e-5, rtol=1e-3)
