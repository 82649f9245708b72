"""The one kernel that SGLang's seeded sampling needs on a CPU. Its draws repeat, but are not those of a GPU."""

import numpy as np
import torch


def noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    table = np.empty((len(seeds), len(columns)), np.uint32)
    for row, key in enumerate(zip(seeds.tolist(), positions.tolist(), strict=True)):
        table[row] = np.random.Philox(key=np.array(key, np.uint64)).random_raw(len(columns)) >> 32
    return torch.from_numpy(table)


torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", noise, mutates_args=())
