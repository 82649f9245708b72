"""Where master weights begin: anywhere among the float32 values that round to the published one.

A master that began in the middle would need many small steps before its rounded value moved at all, so a run's first
steps would be lost on the policy. Spread evenly, any step moves a share of the rounded weights in proportion to its
size, and on average they move just as the masters do. A long run comes to this state by itself.
"""

from functools import cache

import torch

_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix get the same offsets


def spread(exact: torch.Tensor, rounding: torch.dtype) -> torch.Tensor:
    """Float32 values that round to these. They depend on nothing else, so all ranks and all replays agree."""
    values = exact.float()
    half_cell = int(torch.finfo(rounding).eps / torch.finfo(torch.float32).eps) // 2
    if not half_cell:
        return values
    offsets = _offsets(half_cell).repeat(values.numel() // _PERIOD + 1)[: values.numel()].view(values.shape)
    return torch.where(values == 0, values, (values.view(torch.int32) + offsets).view(torch.float32))


@cache
def _offsets(half_cell: int) -> torch.Tensor:
    """In float32's last place."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 - half_cell, half_cell, (_PERIOD,), generator=generator, dtype=torch.int32, device="cpu")
