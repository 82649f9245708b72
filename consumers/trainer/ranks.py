"""The processes that train one model together. What they tell each other goes over gloo as MessagePack, not pickle."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from msgspec import msgpack

from rollbook.consumers.models import loading
from rollbook.schemas.config.train import RENDEZVOUS, TrainConfig
from rollbook.schemas.errors import InputError

_PATIENCE = timedelta(minutes=30)
T = TypeVar("T")


class Ranks(NamedTuple):
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def share(self, value: T, kind: Any, source: int = 0) -> T:
        """The value that rank `source` gave, whose type is `kind`."""
        if self.size == 1:
            return value
        data = bytearray(msgpack.encode(value))
        length = torch.tensor(len(data), device="cpu")
        dist.broadcast(length, source, self.group)
        data = data if self.rank == source else bytearray(int(length))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), source, self.group)
        shared: T = msgpack.decode(data, type=kind)
        return shared

    def gather(self, value: str) -> list[str]:
        return [self.share(value, str, source) for source in range(self.size)]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(values := values.to("cpu", copy=True), group=self.group)
        return values


ALONE = Ranks()


def of_world() -> Ranks:
    """The ranks of the default process group, or this process alone if there is none."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return ALONE
    return Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=_PATIENCE))


@contextmanager
def joined(config: TrainConfig) -> Iterator[tuple[Ranks, torch.device]]:
    """This process's place and device, from the variables that `torchrun` sets."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1
    device = loading.claim_device(config.device, config.threads, shared=config.max_staleness > 0)
    if size == 1:
        yield ALONE, device
        return
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(config.threads or max(1, torch.get_num_threads() // local))
    if device.type == "cuda":
        first = device.index or 0
        if first + local > torch.cuda.device_count():
            raise InputError(f"{local} ranks need GPUs {first} to {first + local - 1}, and this host lacks the last")
        torch.cuda.set_device(device := torch.device("cuda", first + int(os.environ["LOCAL_RANK"])))
    if local == size:  # no other host takes part, so none is listened to
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
    meeting = os.environ.get(RENDEZVOUS)
    store = dist.FileStore(meeting, size) if meeting else None  # type: ignore[attr-defined]
    backend, rank = dist.get_default_backend_for_device(device), int(os.environ["RANK"])
    dist.init_process_group(backend, timeout=_PATIENCE, world_size=size, rank=rank, store=store)
    yield of_world(), device
    dist.destroy_process_group()  # not after an error, when it could wait for the others
