"""Groups a second through a queue's whole cycle, beside straw-queue: submit, lease, publish, complete, read, save.

A group has a prompt of 64 tokens and 8 samples, each with token ids, logprobs, a mask, a version and a reward. Every
sync and hash is on, on both sides. Ours goes through `rollbook.create_queue`, as docs/python.md shows it.

  TOKENS         one caller, who moves a batch at a time. Each side is given the batch size that suits it best
  single/TOKENS  the same, a group at a time: each call has returned before the next is made
  http/TOKENS    ours is `rollbook serve` in another process, and straw is still in the caller's
  slow-sync      64 workers, who each lease, publish and complete a group at a time, while every sync takes 16 ms more

A figure is the median of rounds in which the two sides take turns. strace counts the syncs in separate runs, and
delays them for the last case. The files go under TMPDIR, which must be on a real disk.

Two costs of the machine are kept out of every trial, on both sides. The memory that the page cache will take is
touched beforehand, since a virtual machine's first touch of a page costs several times as much as writing it to disk.
And files are emptied after a trial but deleted only at the end, since ext4 with no journal is slow to make files for a
minute after many deletions.
"""

import asyncio
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from cycles import SIDES, Timer
from results import Results, arguments

BATCHES = {256: (16, 64, 256), 4096: (4, 16, 64), 32768: (2, 4, 16)}
MOST_BYTES_A_SECOND, MOST_PACKS_A_SECOND = 1.5e9, 1500  # which bound the memory that is touched
WORKERS, SLOW_SYNC_MS = 64, 16
SYNCS = "fsync,fdatasync,sync_file_range,msync,syncfs"


def trial(side: str, shape: str, tokens: int, size: int, seconds: float) -> Timer:
    """`size` is of a batch or, for a crowd, the number of workers."""
    folder, timer = Path(tempfile.mkdtemp()), Timer(seconds)
    np.ones(int(seconds * min(MOST_BYTES_A_SECOND, 64 * tokens * size * MOST_PACKS_A_SECOND)), np.uint8)
    asyncio.run(getattr(SIDES[side], shape)(folder / "queue", tokens, size, timer))
    for path in folder.rglob("*"):
        if path.is_file():
            os.truncate(path, 0)
    os.sync()
    return timer


def traced(side: str, shape: str, tokens: int, size: int, seconds: float, delay_ms: int = 0) -> tuple[float, float]:
    """A trial's rate, and its syncs for each group."""
    with tempfile.NamedTemporaryFile("r") as trace:
        command = ["strace", "-f", "--seccomp-bpf", "-ttt", "-o", trace.name, f"--trace={SYNCS}"]
        command += [f"--inject={SYNCS}:delay_enter={delay_ms}ms"] * bool(delay_ms)
        command += [sys.executable, __file__, "--trial", json.dumps([side, shape, tokens, size, seconds])]
        began, ended, groups = json.loads(
            subprocess.check_output(command, env=os.environ | {"TMPDIR": tempfile.gettempdir()})
        )
        times = re.findall(r"^\d+ +([\d.]+) \w+\(", trace.read(), re.MULTILINE)
    return groups / (ended - began), sum(began <= float(at) <= ended for at in times) / groups


def compare(results: Results, tokens: int, seconds: float, rounds: int) -> None:
    rates = defaultdict(list)
    for _ in range(rounds):
        for size in (1, *BATCHES[tokens]):
            for side in ("ours", "straw"):
                rates[side, size].append(trial(side, "alone", tokens, size, seconds).rate)
    rate = {key: statistics.median(found) for key, found in rates.items()}
    best = {side: max(BATCHES[tokens], key=lambda size: rate[side, size]) for side in ("ours", "straw")}
    for prefix, ours, peer in (("", best["ours"], best["straw"]), ("single/", 1, 1)):
        more = {"batch": ours, "peer_batch": peer}
        if shutil.which("strace") and tokens == min(BATCHES):
            more["syncs_per_group"] = traced("ours", "alone", tokens, ours, seconds)[1]
            more["peer_syncs_per_group"] = traced("straw", "alone", tokens, peer, seconds)[1]
        results.add(f"{prefix}{tokens}", rate["ours", ours], rate["straw", peer], "/s", **more)
    for prefix, ours, peer in (("http/", best["ours"], best["straw"]), ("http/single/", 1, 1)):
        served = trial("ours", "served", tokens, ours, 2 * seconds).rate
        results.add(f"{prefix}{tokens}", served, rate["straw", peer], "/s", batch=ours, peer_batch=peer)


def compare_crowds(results: Results, seconds: float) -> None:
    ours, syncs = traced("ours", "crowd", 256, WORKERS, seconds, SLOW_SYNC_MS)
    peer, peer_syncs = traced("straw", "crowd", 256, WORKERS, seconds, SLOW_SYNC_MS)
    results.add("slow-sync", ours, peer, "/s", syncs_per_group=syncs, peer_syncs_per_group=peer_syncs)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of one trial")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, nargs="*", choices=list(BATCHES), default=list(BATCHES))
    parser.add_argument("--trial", type=json.loads, help="run one trial, as is done under strace")
    options = parser.parse_args()
    if options.trial:
        timer = trial(*options.trial)
        print(json.dumps([timer.began, timer.ended, timer.groups]))
        return
    results, began = Results(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="queue-cycle-") as tempfile.tempdir:
        for tokens in options.tokens:
            compare(results, tokens, options.seconds, options.rounds)
        if shutil.which("strace"):
            compare_crowds(results, 10 * options.seconds)
        else:
            print("strace is not installed, so syncs were neither counted nor delayed")
    print(f"{time.monotonic() - began:.0f} s in all")
    results.finish(options.json)


if __name__ == "__main__":
    main()
