"""Runs a range of seeded schedules, or shows one."""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter

from tests.simulation.schedule import simulator

_CHUNK = 250


def run_some(seeds):
    fired, struck, failures, began = Counter(), Counter(), [], time.process_time()
    with simulator() as it:
        for outcome in map(it.run, seeds):
            fired.update(outcome.fired)
            struck.update(outcome.struck)
            if outcome.violations:
                failures.append(outcome.failure())
    return fired, struck, failures, time.process_time() - began


def campaign(first, count, processes):
    fired, struck, failed, seconds = Counter(), Counter(), 0, 0.0
    chunks = [range(start, min(start + _CHUNK, first + count)) for start in range(first, first + count, _CHUNK)]
    run_some([0])  # so that the compiled kernels are loaded once
    gc.freeze()
    gc.set_threshold(100_000)
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        for more_fired, more_struck, failures, more_seconds in pool.imap(run_some, chunks):
            fired, struck, seconds = fired + more_fired, struck + more_struck, seconds + more_seconds
            failed += len(failures)
            for failure in failures:
                print(failure, flush=True)
    for kind, times in sorted(fired.items()):
        print(f"{times:>10,}  {kind}")
    print(f"{struck.total():>10,}  deaths in the middle of a hand-off, at {len(struck)} kinds of hand-off")
    print(f"{count:,} schedules, {failed:,} with a violation, {1000 * seconds / count:.1f} ms of CPU each")
    return failed


def show(seed):
    with simulator() as it:
        outcome = it.run(seed)
    for now, process, what in outcome.trace:
        print(f"{now:9.4f}  {process:<16} {what}")
    return len(outcome.violations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many seeds")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--trace", type=int, metavar="SEED", help="print all that happens in one schedule")
    options = parser.parse_args()
    failed = campaign(options.first, options.count, options.processes) if options.trace is None else show(options.trace)
    gc.unfreeze()
    sys.exit(bool(failed))
