"""A rank of `test_ranks.py`. It saves what it computes under FOLDER, for the test to compare with one rank."""

import math
import sys
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

import rollbook
from rollbook.consumers.models.conversion import from_torch
from rollbook.consumers.trainer import loop
from rollbook.consumers.trainer.ranks import joined
from rollbook.infra.store import FileStore
from rollbook.pipeline.weights import tensors
from rollbook.schemas.records import Cursor
from tests.support.queues import group, sample
from tests.support.training import batch, config, gradients, learner, plain_model, published

CASES = {
    "tied": ("llama", {}),
    "cut up": ("llama", {"micro_batch_tokens": 12}),
    "experts": ("mixtral", {"micro_batch_tokens": 25, "loss": "gspo", "clip": 0.2}),
    "unpadded": ("bloom", {"kl": 0.5}),
    "bfloat16": ("llama", {"precision": "bfloat16", "max_gradient_norm": 1e9}),
}


def batches(model):
    """In the second, the first rank's responses are all one token long, and the other's are not."""
    pairs = [[sample(n, [7 + n] * size, n, logprobs=[math.nan] * size) for n in range(2)] for size in (1, 3)]
    return [batch(model), [group("t", [1] * 4, pairs[0]), group("t", [2, 3], pairs[1])]]


def built_in(folder, ranks):
    for case, (kind, settings) in CASES.items():
        trained, store = learner(folder / kind, ranks=ranks, **settings), FileStore(folder / case)
        loop.restore(trained, store, ranks)
        for step, groups in enumerate(batches(folder / kind), 2):
            metrics = trained.step(groups, step)
            found = {name: from_torch(it) for name, it in gradients(trained).items()}
            store.put(f"gradient-{step}-{ranks.rank}", tensors.serialise(found, {"loss": str(metrics.loss)}))
            loop.save(trained, store, ranks, Cursor(step), keep=9)
        store.put(f"published-{ranks.rank}", tensors.serialise(published(trained), {}))


def users_own(folder):
    model = plain_model(folder / "mixtral")
    for module in [*model.model.layers, model]:
        fully_shard(module)
    with rollbook.open(folder / "run").trainer(distributed=True) as trainer:
        trainer.publish(model, 0, dtype=torch.bfloat16)
        for share in trainer.dataset(packed=True, max_tokens=20):
            for it in share.micro_batches:
                loss = -(it.score(model(**it.inputs).logits) * it.advantages).sum()
                (loss * trainer.ranks.size / share.tokens).backward()
            torch.optim.SGD(model.parameters(), 1).step()
            trainer.publish(model, share.step)


if __name__ == "__main__":
    with joined(config(device="cpu").train) as (ranks, _):
        built_in(Path(sys.argv[1]), ranks)
        users_own(Path(sys.argv[1]))
