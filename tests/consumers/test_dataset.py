import json
import random

import pytest
import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader

from rollbook.consumers.trainer.dataset import Dataset, Step
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Origin
from rollbook.schemas.records import Cursor
from tests.support.queues import group, sample
from tests.support.runs import manifest
from tests.support.training import assert_same_gradients, batch, plain_model, stocked_run, textbook_gradient


def shares(groups, ranks, **options):
    steps, run = [Step(1, groups, Cursor(1))], manifest({"rollout.temperature": 0.7})
    return [next(iter(Dataset(lambda _: steps, run, rank=n, ranks=ranks, **options))) for n in range(ranks)]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("ranks", [1, 3, 10])
def test_the_shares_of_all_ranks_add_up_to_the_gradient_of_the_batch(tiny_model, packed, ranks):
    model = plain_model(tiny_model)
    for share in shares(batch(tiny_model), ranks, packed=packed, max_tokens=30, pad_token=7):
        for it in share.micro_batches:
            ratio = (it.score(model(**it.inputs).logits) - it.logprobs).exp()
            loss = -torch.min(ratio * it.advantages, ratio.clamp(0.8, 1.2) * it.advantages)
            (loss[it.loss_mask].sum() / share.tokens).backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_same_gradients(found, textbook_gradient(tiny_model, batch(tiny_model))[1])


@pytest.mark.parametrize("packed", [False, True])
def test_ranks_get_each_scored_sample_once_in_even_shares_and_as_many_micro_batches(packed):
    rng = random.Random(0)
    lengths = [[min(400, int(rng.paretovariate(1) * 20)) for _ in range(8)] for _ in range(16)]
    groups = [
        group(f"t:{g}", [1] * (g + 1), [sample(n, [5] * size, n or None) for n, size in enumerate(sizes)])
        for g, sizes in enumerate(lengths)
    ]
    found = shares(groups, 4, packed=packed, max_tokens=512)
    batches = [it for share in found for it in share.micro_batches]
    given = sorted((row.group.task, row.sample.index) for it in batches for row in it.rows)
    assert given == sorted((f"t:{g}", n) for g in range(16) for n in range(1, 8))
    tokens = sum(sum(sizes[1:]) for sizes in lengths)
    assert {(it.tokens, it.samples, it.reward, len(it.micro_batches)) for it in found} == {
        (tokens, 112, 4, len(batches) / 4)
    }
    assert sum(it.loss_mask.sum() for it in batches) == tokens
    assert max(it.input_ids.numel() for it in batches) <= 512
    loads = [sum(int(it.attention_mask.sum()) for it in share.micro_batches) for share in found]
    assert max(loads) < 1.02 * min(loads)
    if packed:
        assert batches[0].cu_seqlens[:-1].tolist() == (batches[0].position_ids[0] == 0).nonzero()[:, 0].tolist()


def test_a_saved_state_goes_on_with_the_same_batches_on_any_number_of_ranks(tiny_model, tmp_path):
    run = stocked_run(tmp_path / "run", tiny_model, 3)
    with run.trainer() as trainer:
        data, tasks, states = trainer.dataset(), [], []
        for share in DataLoader(data, batch_size=None):
            tasks.append([it.task for it in share.groups])
            states.append(json.dumps(data.state_dict()))
    with run.trainer() as trainer:
        data = trainer.dataset(rank=1, ranks=2)
        data.load_state_dict(json.loads(states[0]))
        assert (data.step, [[it.task for it in share.groups] for share in data]) == (1, tasks[1:])
        assert (len(tasks), json.dumps(data.state_dict()) != states[0], data.step) == (3, True, 3)


def test_a_state_from_another_run_is_refused_unless_this_one_inherited_its_step():
    parent = Dataset(lambda _: [Step(2, [group()], Cursor(2))], replace(manifest(), id="parent"))
    list(parent)
    for step, state, message in [(1, parent.state_dict(), "another run"), (2, {"step": 2}, "not what a dataset")]:
        fork = Dataset(iter, replace(manifest(), origin=Origin("fork", "", step, 0, [], "parent")))
        with pytest.raises(InputError, match=message):
            fork.load_state_dict(state)
    fork.load_state_dict(parent.state_dict())
    assert fork.step == 2
