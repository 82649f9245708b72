"""Real SGLang servers on loopback, and a trainer's side for them to follow."""

import hashlib
import os
import shutil
from contextlib import asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import msgspec
import psutil
import torch

from rollbook.consumers.engines.sglang import client, health, launcher
from rollbook.consumers.engines.sglang.attendant import Attendant
from rollbook.consumers.engines.sglang.gateway import Gateway
from rollbook.consumers.engines.sglang.staging import Stager
from rollbook.consumers.models import loading
from rollbook.consumers.models.conversion import from_torch
from rollbook.infra.store import FileStore
from rollbook.infra.tasks import race
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.pipeline.weights.chain import Writer
from rollbook.pipeline.weights.mirror import Mirror
from rollbook.schemas.config import parse_config
from rollbook.schemas.config.engines import SglangConfig
from rollbook.schemas.config.train import WeightsConfig
from rollbook.schemas.records import Policy
from tests.support.fakes import MemoryLog
from tests.support.queues import until
from tests.support.runs import FACTS, running

PYTHON = Path(__file__).parents[2] / ".venv-sglang/bin/python"
SETTINGS = {"engine.kind": "sglang", "engine.device": "cpu", "sglang.python": str(PYTHON)}
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_UNPINNED = """
def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.mem_cache.pool_host.common._cuda_host_register", lambda *_: None, HookType.AROUND)
"""


@contextmanager
def server(model, folder, arguments="", *, environment=(), gpus=(), **settings):
    """A server that someone else started, on its own copy of the model."""
    config = parse_config({"model": "m", "sglang.arguments": arguments, **SETTINGS, **settings})
    launcher.check(config)
    copy = shutil.copytree(model, folder / "served")
    with (
        mock.patch.dict(os.environ, environment),
        launcher.launch(config, copy, gpus, folder / "sglang.log", "theirs") as launched,
    ):
        yield launched


def without_pinned_memory(folder):
    """The environment for a server that records routed experts. It pins their buffer, which needs a GPU."""
    (info := folder / "unpinned-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: unpinned\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nunpinned = unpinned:register\n")
    (folder / "unpinned.py").write_text(_UNPINNED)
    return {"PYTHONPATH": str(folder)}


async def until_ready(launched):
    async with client.connect(launched.address) as direct:
        await race(health.until_exit(launched), health.until_ready(direct, 300))


def keys(launched):
    return {client.API_KEY: launched.address.api_key, client.ADMIN_KEY: launched.address.admin_key}


def process(launched):
    port = launched.address.url.rpartition(":")[2]
    return next(child for child in psutil.Process().children() if port in child.cmdline())


def scheduler(parent):
    return next(child for child in parent.children(recursive=True) if "sglang::scheduler" in child.cmdline()[0])


async def checksums(direct):
    """The server's own SHA-256 of each parameter, for each rank."""
    reply = msgspec.json.decode(await direct.command("weights_checker", {"action": "raw_checksum"}))
    return [rank["checksums"] for rank in reply["ranks"]]


def llama_checksums(tensors, names, dtype=torch.float32):
    """What one rank of SGLang's Llama should report for these checkpoint tensors."""

    def parts(name):
        fused = name.split(".")[-2]
        if fused == "embed_tokens":  # it is padded to a multiple of 64 rows
            return [tensors[name], torch.zeros_like(tensors[name][: -len(tensors[name]) % 64])]
        return [tensors[name.replace(fused, part)] for part in _FUSED.get(fused, [fused])]

    return {
        name: hashlib.sha256(torch.cat(parts(name)).to(dtype).view(torch.uint8).numpy()).hexdigest() for name in names
    }


class Rig:
    """A queue, a chain of versions and an engine that follows them, all in this process."""

    def __init__(self, model, folder, queue):
        self.store, self.queue = FileStore(folder / "run"), queue
        self.tensors = loading.read_source(model, "auto")
        self.writer = Writer(self.store, WeightsConfig(), [])
        self.reporter = Reporter("engine")
        self._random = torch.Generator().manual_seed(0)

    async def publish(self, share=0.02):
        """A version in which this share of every tensor has changed a great deal."""
        for name, tensor in self.tensors.items():
            changed = torch.rand(tensor.shape, generator=self._random) < share
            self.tensors[name] = tensor + 0.2 * changed * torch.randn(tensor.shape, generator=self._random).to(tensor)
        weights = {name: from_torch(tensor.contiguous()) for name, tensor in self.tensors.items()}
        version = self.writer.write(weights, 0)
        await self.queue.publish("trainer", version)
        return version

    async def serving(self, seconds=90):
        def current():
            if self.task.done():
                self.task.result()
            return not self.engine.fault and self.writer.newest.hash in self.reporter.report.doing

        await until(current, seconds)

    async def step(self, share=0.02):
        """Returns the route that the update took."""
        self.attendant.last_update = None
        await self.publish(share)
        await self.serving()
        return self.attendant.last_update and self.attendant.last_update.route


@asynccontextmanager
async def attached(launched, model, folder, *, address=None, ready=True, max_samples=256, turn=nullcontext, **config):
    if ready:
        await until_ready(launched)
    async with (
        coordinate(MemoryLog(), FileStore(folder / "run"), Policy()) as queue,
        client.connect(launched.address) as direct,
    ):
        await queue.join_trainer("trainer")
        rig = Rig(model, folder, queue)
        rig.direct, rig.engine = direct, Gateway(FACTS, max_samples)
        await rig.publish(0)
        with Mirror(folder / "mirror") as rig.mirror:
            rig.mirror.furnish(model)
            stager = Stager(rig.store, rig.mirror)
            rig.attendant = attendant = Attendant(rig.engine, stager, SglangConfig(**config), rig.reporter, turn)
            work = race(attendant.listen(queue), attendant.attach(address or launched.address))
            async with running(work) as rig.task:
                await rig.serving()
                yield rig
