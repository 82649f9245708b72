"""How long one SGLang server generates nothing when it takes new weights: in place, and by a reload from disk.

The model has the shape of a Qwen2.5 model, in bf16 with random weights, since neither
way depends on the values. Each version changes 1% of the weights, spread evenly, which is the worst case for writing
in place. The server has no request, so no decode step is in either pause. The peer sends slime's calls, to reload a
checkpoint that is already patched and in the page cache.
"""

import asyncio
import os
import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from results import Results, arguments
from weight_pairs import CACHE, MODELS

from rollbook.consumers.engines.sglang import launcher
from rollbook.consumers.engines.sglang.attendant import Attendant
from rollbook.consumers.engines.sglang.client import Client, label
from rollbook.consumers.engines.sglang.gateway import Gateway
from rollbook.consumers.engines.sglang.staging import Stager
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import FileStore
from rollbook.infra.tasks import race
from rollbook.pipeline.coordinator import coordinate
from rollbook.pipeline.reporter import Reporter
from rollbook.pipeline.weights import tensors
from rollbook.pipeline.weights.chain import Writer
from rollbook.pipeline.weights.mirror import Mirror
from rollbook.pipeline.weights.tensors import Tensor
from rollbook.schemas.config import Config, parse_config
from rollbook.schemas.manifest import ModelFacts
from rollbook.schemas.records import Policy, Version

ROUNDS, CHANGED = 9, 0.01
KEYS = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
SHAPES = {"0.5B": (896, 4864, 14, 24), "1.5B": (1536, 8960, 12, 28), "3B": (2048, 11008, 16, 36)}
random = np.random.default_rng(0)


def make_model(folder: Path, size: str) -> dict[str, Tensor]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    from rollbook.consumers.models.conversion import from_torch

    config = Qwen2Config(
        **dict(zip(KEYS, SHAPES[size], strict=True)), num_key_value_heads=2, tie_word_embeddings=True, dtype="bfloat16"
    )
    config.architectures = ["Qwen2ForCausalLM"]
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODELS["smollm2"]).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    return {name: from_torch(torch.randn(shape).mul_(0.02).bfloat16()) for name, shape in shapes.items()}


def make_versions(config: Config, store: FileStore, weights: dict[str, Tensor]) -> list[Version]:
    """All before the server starts, so that it and the page cache have the memory to themselves."""
    writer = Writer(store, config.weights, [])
    versions = [writer.write(dict(weights), 0)]
    for _ in range(ROUNDS):
        weights.update(tensors.copy(weights))
        for tensor in weights.values():
            words = tensor.data.view(np.uint16)
            places = random.geometric(CHANGED, int(1.1 * CHANGED * len(words))).cumsum()
            words[places[places < len(words)]] ^= 1
        versions.append(writer.write(dict(weights), 0))
    return versions


async def reload(client: Client, folder: Path, version: Version) -> float:
    """Retracting is the quickest pause that allows a flush. Aborting, SGLang's default, can add a second."""
    start = time.perf_counter()
    await client.command("pause_generation", {"mode": "retract"})
    await client.command("update_weights_from_disk", {"model_path": str(folder), "weight_version": label(version)}, 600)
    await client.command("continue_generation", {"torch_empty_cache": False})
    return time.perf_counter() - start


async def checksum(client: Client) -> str:
    reply = await client.command("weights_checker", {"action": "raw_checksum"}, 600)
    return msgspec.json.decode(reply)["per_engine_checksum"]


async def measure(config: Config, folder: Path, size: str, results: Results) -> None:
    store = FileStore(folder)
    versions = make_versions(config, store, make_model(folder / "mirror", size))
    gateway = Gateway(ModelFacts("", "", 151_936, 2048, []), 1)
    rounds = []

    async def publish(version: Version) -> None:
        await queue.publish("trainer", version)
        while gateway.version != version:
            await asyncio.sleep(0.2)

    async def drive() -> None:
        await publish(versions[0])
        for number, version in enumerate(versions[1:]):
            await publish(version)
            update, gateway.updating = attendant.last_update, True  # or the peer's pause would be taken for a fault
            assert update.route == "in place"
            patched = number == 0 and await checksum(gateway.client)
            await asyncio.to_thread(os.sync)
            rounds.append([*update[1:], await reload(gateway.client, mirror.folder, version)])
            assert number or patched == await checksum(gateway.client)
            gateway.updating = False

    SqliteLog.create(folder / "journal")
    with Mirror(folder / "mirror") as mirror:
        attendant = Attendant(gateway, Stager(store, mirror), config.sglang, Reporter("engine"), nullcontext)
        start = partial(launcher.launch, config, mirror.folder, config.engine.gpus, folder / "sglang.log")
        async with coordinate(SqliteLog(folder / "journal", write=True), store, Policy()) as queue:
            await queue.join_trainer("trainer")
            await race(drive(), attendant.listen(queue), attendant.launch(start))
    fetch, decode, pause, peer = (1000 * statistics.median(column) for column in zip(*rounds, strict=True))
    results.add("pause", pause, peer, "ms", fetch=fetch, decode=decode, parameters=versions[0].size / 2)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--size", choices=SHAPES, default="3B", help="it needs about 6 bytes of memory a parameter")
    parser.add_argument("--python", default=str(Path(__file__).parents[1] / ".venv-sglang/bin/python"))
    parser.add_argument("--device", default="cpu", help="cpu, or auto for a GPU")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of the server, on a CPU")
    options = parser.parse_args()
    engine = {"kind": "sglang", "device": options.device, "precision": "bfloat16", "threads": options.threads}
    settings = {f"engine.{key}": value for key, value in engine.items()}
    settings |= {"model": "made here", "sglang.python": options.python, "sglang.arguments": "--max-total-tokens 2048"}
    launcher.check(config := parse_config(settings))
    results = Results()
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        asyncio.run(measure(config, Path(folder), options.size, results))
    results.finish(options.json)


if __name__ == "__main__":
    main()
