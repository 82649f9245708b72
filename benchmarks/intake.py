"""Reading prompts, against Polars on the same file. Tokenising is left out.

read    every row of a shuffled epoch is parsed into memory, against `polars.read_*`
rows    each row is also shuffled and its prompt, label and metadata are found, against that and `iter_rows`
start   on a file ten times as large, all that a new run does with it up to its first prompts, against `polars.read_*`
memory  the peak of a process that goes through every row of that file, against one that calls `polars.read_*`
"""

import gc
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
from results import Results, arguments

from rollbook.producers import sources
from rollbook.producers.fields import extract
from rollbook.producers.sources import Place
from rollbook.producers.survey import look_over
from rollbook.schemas.config.prompts import PromptsConfig

READERS = {"jsonl": pl.read_ndjson, "parquet": pl.read_parquet, "csv": pl.read_csv}
WORDS = (
    "a baker sells buys loaves apples each day week for at and then half twice as many more than her his friend "
    "how much does pay earn in total left dollars cents miles hours, minutes. train garden pupils tickets share"
)
REPEATS = 5
DISTINCT = 100_000  # texts, which a number in front then makes into as many different prompts as are wanted


def write(path: Path, count: int) -> None:
    """Prompts of 20 to 70 words, about as long as GSM8K's."""
    random, words = np.random.default_rng(0), np.array(WORDS.split())
    texts = pl.Series([" ".join(random.choice(words, length)) for length in random.integers(20, 70, DISTINCT)])
    number = pl.col("number")
    frame = pl.LazyFrame({"number": np.arange(count)}).select(
        prompt=pl.format("{}. {}?", number, pl.lit(texts).gather(number * 7919 % DISTINCT)),
        label=(number * 31 % 9973).cast(pl.String),
        data_source=pl.format("set-{}", number % 7),
    )
    {".jsonl": frame.sink_ndjson, ".parquet": frame.sink_parquet, ".csv": frame.sink_csv}[path.suffix](path)


def read(config: PromptsConfig) -> int:
    [source] = sources.open_sources(config)
    return sum(rows.total for _, loaded in source.windows(Place(), 0) for rows in loaded)


def rows(config: PromptsConfig, limit: int | None = None) -> int:
    [source] = sources.open_sources(config)
    return sum(1 for row, _ in islice(source.epoch(Place(), 0), limit) if extract(row.read(), config).prompt)


def start(config: PromptsConfig) -> int:
    """What `train` checks, and then what its producer does."""
    [source] = sources.open_sources(config)
    look_over(source.in_order(), source.name, config)
    assert sources.fingerprint(config) == sources.fingerprint(config)
    return rows(config, 256)


def seconds(work: Callable[[], int], expected: int) -> float:
    began = time.perf_counter()
    count = work()
    assert count == expected, f"{count} rows in place of {expected}"
    return time.perf_counter() - began


def best(ours: Callable[[], int], peer: Callable[[], int], expected: int, repeats: int) -> list[float]:
    return np.min([(seconds(ours, expected), seconds(peer, expected)) for _ in range(repeats)], axis=0).tolist()


def compare(results: Results, path: Path, count: int) -> None:
    kind, config = path.suffix[1:], PromptsConfig(path=str(path))
    reader = READERS[kind]
    results.add(f"read {count:,} {kind}", *best(lambda: read(config), lambda: len(reader(path)), count, REPEATS), "s")
    each = best(lambda: rows(config), lambda: sum(1 for _ in reader(path).iter_rows(named=True)), count, 2)
    results.add(f"rows {count:,} {kind}, each as Python objects", *each, "s")


def peak_megabytes() -> float:
    """Of this program alone: `getrusage` would count what its parent held."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def alone(side: str, path: Path, count: int) -> dict[str, float]:
    if side == "peer":
        return {"seconds": seconds(lambda: len(READERS[path.suffix[1:]](path)), count), "peak": peak_megabytes()}
    config = PromptsConfig(path=str(path))
    took = seconds(lambda: start(config), min(count, 256))
    seconds(lambda: rows(config), count)
    return {"seconds": took, "peak": peak_megabytes()}


def in_new_process(side: str, path: Path, count: int) -> dict[str, float]:
    command = [sys.executable, __file__, "--rows", str(count), "--alone", side, str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = arguments(__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--no-large", action="store_true", help="leave out the file that is ten times as large")
    parser.add_argument("--alone", nargs=2, metavar=("SIDE", "FILE"), help="measure one side in this process")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # as every `rollbook` command does
    if options.alone:
        print(json.dumps(alone(options.alone[0], Path(options.alone[1]), options.rows)))
        return
    results, large = Results(), 10 * options.rows
    for kind in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, f"prompts.{kind}"), options.rows)
            compare(results, path, options.rows)
            if not options.no_large and kind != "csv":
                tenth = in_new_process("ours", path, options.rows)
                write(path, large)
                ours, peer = in_new_process("ours", path, large), in_new_process("peer", path, large)
                results.add(f"start {large:,} {kind}", ours["seconds"], peer["seconds"], "s", tenth=tenth["seconds"])
                results.add(f"memory {large:,} {kind}", ours["peak"], peer["peak"], "MB", tenth=tenth["peak"])
    results.finish(options.json)


if __name__ == "__main__":
    main()
