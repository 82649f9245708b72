"""Our weight delta beside XOR + zstd-1 + xxh3, the peer of each case, and beside index + value.

All get the same tensors in memory and the same threads. Each knows its base's hash, hashes what it encodes, and
verifies what it applies. Times are medians of rounds in which they take turns.
"""

import functools
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import weight_peers as peers
from results import Results, arguments
from weight_pairs import CACHE, RUNS, pair

from rollbook.pipeline.weights import delta, folder_delta, folders, tensors
from rollbook.pipeline.weights.hashing import digest
from rollbook.pipeline.weights.tensors import Tensor, Weights

ROUNDS = 15


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def entropy_bits(old: Weights, new: Weights) -> float:
    """The least that a code can take if it treats each step as drawn given its tensor and old exponent alone."""
    bits = 0.0
    for name, tensor in old.items():
        before, after = tensor.data.view(np.uint16), new[name].data.view(np.uint16)
        exponents, changed = (before >> 7) & 0xFF, before != after
        totals = np.bincount(exponents, minlength=256)
        steps = (after[changed] - before[changed]).astype(np.int64)
        keys, counts = np.unique(steps << 8 | exponents[changed], return_counts=True)
        kept = totals - np.bincount(exponents[changed], minlength=256)
        bits -= counts @ np.log2(counts / totals[keys & 0xFF])
        bits -= kept[kept > 0] @ np.log2(kept[kept > 0] / totals[kept > 0])
    return bits


def compare(results: Results, name: str, old: Weights, new: Weights, threads: int) -> None:
    old, new = tensors.copy(old), tensors.copy(new)
    base, receiver = digest(old), tensors.copy(old)
    encoders = [
        lambda: delta.encode(old, new, base=base, threads=threads),
        lambda: peers.xor_encode(old, new, threads),
        lambda: peers.index_encode(old, new, threads),
        lambda: peers.plain_xor_encode(old, new, threads),
    ]
    made, xor, index, plain = (encode() for encode in encoders)
    file = memoryview(b"".join(made.parts))
    appliers = [
        lambda: delta.apply(receiver, file, name, base=base, threads=threads),
        lambda: peers.xor_apply(receiver, xor, threads),
        lambda: peers.index_apply(receiver, index, threads),
        lambda: peers.plain_xor_apply(receiver, plain, threads),
    ]

    def time_apply(apply: Callable[[], object]) -> float:
        for key, tensor in old.items():
            receiver[key].data[:] = tensor.data
        seconds = timed(apply)
        assert digest(receiver) == made.result
        return seconds

    elements = sum(8 * len(tensor.data) // tensors.BITS[tensor.dtype] for tensor in new.values())
    sizes = made.size / 1e6, peers.xor_size(xor) / 1e6
    more = {"index": peers.index_size(index) / 1e6, "changed": made.changed / elements}
    if all(tensor.dtype == "BF16" for tensor in new.values()):
        more["entropy"] = entropy_bits(old, new) / 8e6
    results.add(f"size/{name}", *sizes, "MB", **more)
    for case, measure, works in ("encode", timed, encoders), ("apply", time_apply, appliers):
        rounds = [[measure(work) for work in works] for _ in range(ROUNDS)]
        ours, peer, *others = (1000 * statistics.median(column) for column in zip(*rounds, strict=True))
        results.add(f"{case}/{name}", ours, peer, "ms", index=others[0], plain_xor=others[1])


def watched(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most megabytes by which memory grew that is not a mapped file."""
    process, done = psutil.Process(), threading.Event()

    def private() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(private())

    seen = [private()]
    (watcher := threading.Thread(target=watch)).start()
    seconds = timed(work)
    done.set()
    watcher.join()
    return seconds, (max(seen) - seen[0]) / 1e6


def scale(threads: int) -> None:
    """Folder to folder, as the commands work, on copies of a real pair. Each copy is rotated, so that none repeats."""
    sources = [folders.read(folder) for folder in pair(RUNS[0])]
    for copies in (4, 8, 16):
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            old, new, file, out = (Path(scratch, name) for name in ("old", "new", "delta", "out"))
            for folder, weights in zip((old, new), sources, strict=True):
                folder.mkdir()
                for copy in range(copies):
                    turned = {f"{copy}.{name}": rotated(tensor, copy) for name, tensor in weights.items()}
                    with (folder / f"{copy}.safetensors").open("wb") as shard:
                        shard.writelines(tensors.serialise(turned, {}))
            os.sync()
            gigabytes = copies * tensors.size(sources[0]) / 1e9
            for work, paths in (folder_delta.make, (old, new, file)), (folder_delta.apply, (old, file, out)):
                seconds, memory = watched(functools.partial(work, *paths, lambda *_: None, threads))
                figures = f"{seconds:.2f} s, {seconds / gigabytes:.2f} s/GB, {memory:.0f} MB of working memory"
                print(f"{work.__name__} on {gigabytes:.1f} GB: {figures}", flush=True)


def rotated(tensor: Tensor, elements: int) -> Tensor:
    return Tensor(tensor.dtype, tensor.shape, np.roll(tensor.data, 2 * elements))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pair", nargs=2, type=Path, metavar=("OLD", "NEW"), help="measure two folders of your own")
    parser.add_argument("--dtypes", action="store_true", help="measure fp16, fp8 and fp32 in place of bf16")
    parser.add_argument("--no-scale", action="store_true", help="leave out the checkpoints of 1 to 4 GB")
    options = parser.parse_args()
    if options.pair:
        pairs = {"yours": options.pair}
    elif options.dtypes:
        pairs = {f"{run.name}-{dtype}": pair(run, dtype) for run in RUNS for dtype in run.dtypes[1:]}
    else:
        pairs = {run.name: pair(run) for run in RUNS}
    results = Results()
    for name, (old, new) in pairs.items():
        compare(results, name, folders.read(old), folders.read(new), options.threads)
    for kind in ("size", "encode", "apply"):
        ratios = [row["ratio"] for row in results.rows if row["case"].startswith(kind)]
        print(f"{kind}: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    if not (options.no_scale or options.pair or options.dtypes):
        scale(options.threads)
    results.finish(options.json)


if __name__ == "__main__":
    main()
