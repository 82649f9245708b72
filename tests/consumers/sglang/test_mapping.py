"""The probe, the mapping and the plugin's writes, on loaders that do each thing that real ones do."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rollbook.consumers.engines.sglang import plugin
from rollbook.consumers.engines.sglang.mapping import RankMapping
from rollbook.consumers.engines.sglang.probe import InexactError
from rollbook.consumers.engines.sglang.staging import Stager
from rollbook.consumers.models.conversion import from_torch, to_torch
from rollbook.pipeline.weights.chain import Writer
from rollbook.pipeline.weights.mirror import Mirror
from rollbook.schemas.config.train import WeightsConfig

EXACT = {
    "whole": lambda p, w: p.view(24, 40).copy_(w),
    "rows": lambda p, w: p[100:580].view(12, 40).copy_(w.narrow(0, 12, 12)),
    "columns": lambda p, w: p[:480].view(24, 20).copy_(w[:, 20:]),
    "turned": lambda p, w: p.view(40, 24).copy_(w.t().contiguous()),
    "interleaved": lambda p, w: p.view(3, 2, 4, 40).copy_(w.view(2, 3, 4, 40).transpose(0, 1)),
    "strided": lambda p, w: p.view(24, 40)[:12, ::2].copy_(w[::2, 1::2]),
    "twice": lambda p, w: [part.view(12, 40).copy_(w.chunk(2)[1]) for part in p.chunk(2)],
    "cast": lambda p, w: p.view(24, 40).copy_(w.to(torch.float32)),
}
INEXACT = {
    "scaled": lambda p, w: p.view(24, 40).copy_(w * 2),
    "quantised": lambda p, w: p.view(24, 40).copy_(w.to(torch.float8_e4m3fn)),
    "joined": lambda p, w: p.view(24, 40).copy_(torch.cat(w.chunk(2)[::-1])),
    "spread": lambda p, w: p.view(24, 40).copy_(w[0]),
    "ignored": lambda p, w: None,
}


class Model(torch.nn.Module):
    def __init__(self, load):
        super().__init__()
        self.weight, self._load = torch.nn.Parameter(torch.zeros(960), requires_grad=False), load

    def load_weights(self, weights):
        for _, weight in weights:
            self._load(self.weight.data, weight)


class Deriving(Model):
    def __init__(self, load):
        super().__init__(load)
        self.register_buffer("plus_one", torch.zeros(960))

    def load_weights(self, weights):
        super().load_weights(weights)
        torch.add(self.weight.data, 1, out=self.plus_one)


@pytest.fixture
def engine(store, tmp_path):
    """A mirror at version 0, and a function that moves it on."""
    writer, versions, weight = Writer(store, WeightsConfig(), []), [], torch.randn(24, 40).bfloat16()
    with Mirror(tmp_path / "mirror") as mirror:
        stager = Stager(store, mirror)

        def advance(count=1):
            for _ in range(count):
                weight.view(-1)[np.random.default_rng(len(versions)).integers(0, 960, 30)] += 1
                versions.append(writer.write({"w": from_torch(weight.clone())}, 0))
            stager.advance(versions)

        def call(model, **payload):
            context = SimpleNamespace(runners=[("target", SimpleNamespace(model=model))], tp_rank=0)
            plugin.handle(context=context, payload={"model": mirror.folder, "staging": stager.folder, **payload})

        def loaded(model):
            model.load_weights([("w", to_torch(mirror.weights()["w"]))])
            return model

        advance()
        stager.begin(())
        yield SimpleNamespace(stager=stager, advance=advance, call=call, loaded=loaded)


@pytest.mark.parametrize("kind", [Model, Deriving])
@pytest.mark.parametrize("load", EXACT.values(), ids=EXACT)
def test_a_patch_gives_what_the_loader_would(engine, kind, load):
    model, stager = engine.loaded(kind(load)), engine.stager
    before = model.weight.clone()
    engine.call(model, action="learn")
    assert torch.equal(model.weight, before)
    stager.begin([RankMapping((stager.folder / "0.mapping").read_bytes())])
    engine.advance(3)
    assert bool(stager.plan.whole[0]) == (kind is Deriving)
    engine.call(model, action="patch", patches=stager.plan.patches, whole=stager.plan.whole)
    assert not torch.equal(model.weight, before)
    torch.testing.assert_close(model.state_dict(), engine.loaded(kind(load)).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("load", INEXACT.values(), ids=INEXACT)
def test_a_loader_that_does_more_than_copy_has_no_mapping(engine, load):
    with pytest.raises(InexactError):
        engine.call(engine.loaded(Model(load)), action="learn")


def test_weights_that_are_repacked_after_loading_have_no_mapping(engine):
    model = engine.loaded(Model(EXACT["whole"]))
    model.weight.data = model.weight.flip(0)
    with pytest.raises(InexactError, match="repacked"):
        engine.call(model, action="learn")
