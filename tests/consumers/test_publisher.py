import asyncio
import math
import threading

import pytest
import torch

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.local.updater import follow
from rollbook.consumers.models import loading
from rollbook.consumers.models.conversion import to_torch
from rollbook.consumers.trainer.publisher import Publisher
from rollbook.infra.store import names
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.pipeline.weights.chain import Follower, Writer
from rollbook.schemas.config.train import WeightsConfig
from rollbook.schemas.errors import InputError, UnavailableError
from rollbook.schemas.records import Policy
from tests.support.fakes import MemoryLog
from tests.support.queues import until
from tests.support.runs import collect, local_engine, running


def publisher(store, announce):
    return Publisher(Writer(store, WeightsConfig(), []), announce)


def rebuilt(store, versions):
    follower = Follower(store)
    follower.advance(versions)
    return {name: to_torch(tensor) for name, tensor in follower.weights.items()}


def test_tensors_of_any_layout_arrive_rounded_as_asked(store, device):
    tensors = {
        "turned": torch.randn(5, 7, device=device).T,
        "parameter": torch.nn.Parameter(torch.randn(9, device=device)),
        "scalar": torch.tensor(1.5, device=device),
        "empty": torch.zeros(0, 3, device=device),
        "count": torch.arange(4, device=device),
        "eight": torch.randn(6, device=device).to(torch.float8_e4m3fn),
    }
    sender = publisher(store, (versions := []).append)
    for step, dtype in enumerate([torch.bfloat16, torch.bfloat16, None]):
        sender.publish(iter(tensors.items()), step, dtype=dtype)
        sender.flush()
        expected = {name: t.to(dtype) if dtype and t.is_floating_point() else t for name, t in tensors.items()}
        torch.testing.assert_close(rebuilt(store, versions), expected, rtol=0, atol=0, check_device=False)
        tensors["turned"] += 1


def test_training_goes_on_while_a_version_is_written(store):
    gate, versions, weight = threading.Event(), [], torch.zeros(100)
    put = store.put
    store.put = lambda *given: gate.wait() and put(*given)
    sender = publisher(store, versions.append)
    sender.publish({"w": weight}, 0)
    weight += 1
    assert versions == []
    gate.set()
    assert sender.flush() == versions[0]
    assert rebuilt(store, versions)["w"].sum() == 0


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e6])
def test_weights_that_are_not_finite_are_never_published(store, value, device):
    sender = publisher(store, (versions := []).append)
    tensors = {"a": torch.ones(3, device=device), "b": torch.ones(300, device=device)}
    sender.publish(tensors, 0, dtype=torch.float16)
    tensors["b"][123] = value
    with pytest.raises(InputError, match="tensor b holds NaN or infinity"):
        sender.publish(tensors, 1, dtype=torch.float16)
    assert len(names(store, "versions")) == 1
    tensors["b"][123] = 2
    sender.publish(tensors, 1, dtype=torch.float16)
    sender.flush()
    assert rebuilt(store, versions)["b"].sum() == 301


@pytest.mark.gpu
def test_weights_on_a_gpu_are_waited_for_once(store):
    tensors = {str(number): torch.randn(1000, device="cuda") for number in range(50)}
    sender = publisher(store, lambda version: None)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as waits:
            sender.publish(tensors, 0, dtype=torch.bfloat16)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


def test_a_failure_behind_the_caller_s_back_is_raised_by_the_next_call(store):
    def refuse(version):
        raise UnavailableError("gone")

    sender = publisher(store, refuse)
    sender.publish({"w": torch.zeros(1)}, 0)
    with pytest.raises(UnavailableError, match="gone"):
        sender.publish({"w": torch.ones(1)}, 1)


async def test_an_engine_that_fails_to_apply_a_version_is_out_of_service_until_its_hash_matches(store, tiny_model):
    sender, tensors = publisher(store, (versions := []).append), loading.read_source(tiny_model, "auto")
    for _ in range(5):
        sender.publish(tensors, 0)
        tensors = {name: tensor * 1.01 for name, tensor in tensors.items()}
    sender.flush()
    third = bytes(store.get(versions[3].delta.name))
    store.put(versions[3].delta.name, [third[:-1], bytes([third[-1] ^ 1])])
    request, reporter = Request([1], [Draw(0, 0, [], 1)]), Reporter("engine")
    async with (
        coordinate(MemoryLog(), store, Policy()) as queue,
        local_engine(tiny_model, install=False) as engine,
        running(follow(queue, Follower(store), engine, reporter)),
    ):
        installs, install = [], engine.install
        engine.install = lambda weights, version: installs.append(version.id) or install(weights, version)
        await queue.join_trainer("t")
        await asyncio.gather(*(queue.publish("t", version) for version in versions[:3]))
        assert (await collect(engine, request))[0][0].version == 2
        await queue.publish("t", versions[3])
        await until(lambda: reporter.report.error)
        await queue.publish("t", versions[4])
        with pytest.raises(UnavailableError, match="out of service"):
            await collect(engine, request)
        store.put(versions[3].delta.name, [third])
        await until(lambda: versions[4].hash in reporter.report.doing)
        await queue.publish("t", versions[4])
        assert ((await collect(engine, request))[0][0].version, installs) == (4, [2, 4])
