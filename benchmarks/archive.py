"""The size of a compacted archive, and the time and memory of questions to a million samples.

The peer is the same samples as slime dumps them, a `.pt` file for each step. It is read a file at a time, with the
quick and unsafe unpickler, and a look-up, of the middle task, stops at its file. Each step of the million repeats the
same real samples, so it serves for time and memory and not for size.
Each question is asked in a new process, and timed after its imports. Ours is the median of five.
"""

import asyncio
import gc
import json
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import bare_runs
import generated_text
from msgspec.structs import replace
from results import Results, arguments

import rollbook
from rollbook.pipeline import packs
from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.records import Cursor, Metrics, Prompt, Result
from rollbook.schemas.samples import Group, VersionSpan

STRAW_BYTES = 9.0  # a token: int32 id, float32 logprob and a byte of mask
PACK_GROUPS, STEP_GROUPS, TRIES = 16, 125, 5


async def fill(folder: RunFolder, real: list[Group], steps: int, size: int, dumps: Path) -> None:
    """Take groups through the real queue, and dump the same ones."""
    import torch

    dumps.mkdir()
    async with rollbook.open(folder.location).queue() as queue:
        await queue.join_trainer("t")
        await queue.publish("t", bare_runs.version(0))
        cursor = Cursor()
        for step in range(steps):
            numbers = range(step * size, (step + 1) * size)
            chosen = [real[number % len(real)] for number in numbers]
            texts = [
                f'{it.prompt[:-1]}{"" if steps * size == len(real) else f" ({n})"}"'
                for n, it in zip(numbers, chosen, strict=True)
            ]
            prompts = [
                Prompt(it.prompt_tokens.tobytes(), text, it.label, origin=f"prompts.jsonl:{number}")
                for number, it, text in zip(numbers, chosen, texts, strict=True)
            ]
            await queue.submit("prompts", numbers[0], prompts)
            leases = await queue.lease("rollout-1/0a1b2c3d", f"{step:016x}", size)
            groups = [
                replace(
                    it, task=lease.claim.task, prompt=lease.prompt.content, samples=[_at(s, step) for s in it.samples]
                )
                for it, lease in zip(chosen, leases, strict=True)
            ]
            for start in range(0, size, PACK_GROUPS):
                refs = packs.write(folder.store, groups[start : start + PACK_GROUPS])
                await queue.complete(
                    [Result(it.claim.number, ref) for it, ref in zip(leases[start:], refs, strict=False)]
                )
            cursor = (await queue.batch("t", cursor)).cursor
            metrics = Metrics(0.5, 0, 0.1, 0.01, 1e-4, 1.0, 8 * size, sum(it.tokens for it in groups), 5.0, False, 9.0)
            await queue.publish("t", bare_runs.version(step + 1, metrics))
            if step and size == len(real):  # it holds the same as the first, and pickling it again takes minutes in all
                (dumps / f"{step}.pt").hardlink_to(dumps / "0.pt")
            else:
                rows = [_slime_sample(n, group, sample) for n, group in enumerate(chosen) for sample in group.samples]
                torch.save({"rollout_id": step, "samples": rows}, dumps / f"{step}.pt")


def _at(sample, step):
    return replace(sample, versions=[VersionSpan(step, step, len(sample.tokens))])


def _slime_sample(number: int, group: Group, sample) -> dict:
    return {
        "group_index": number,
        "prompt": json.loads(group.prompt),
        "label": group.label,
        "tokens": [*group.prompt_tokens.tolist(), *sample.tokens.tolist()],
        "response": sample.text,
        "response_length": len(sample.tokens),
        "rollout_log_probs": sample.logprobs.tolist(),
        "loss_mask": None,
        "reward": sample.reward,
        "status": "completed",
    }


def build(path: Path, real: list[Group], tokenizer: Path, steps: int, size: int) -> tuple[int, float]:
    """Returns the run's tokens, and the seconds that compacting it took."""
    folder = bare_runs.make(path, {"train.groups": size})
    folder.store.put("model/tokenizer.json", [tokenizer.read_bytes()])
    asyncio.run(fill(folder, real, steps, size, path.with_suffix(".dumps")))
    began, run = time.perf_counter(), rollbook.open(path)
    run.gc()
    return sum(real[number % len(real)].tokens for number in range(steps * size)), time.perf_counter() - began


def bytes_in(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file() and file.parent.name != "model")


def ask_ours(question: str, path: Path, task: int):
    import polars as pl

    import rollbook.consumers.analysis.report.figures
    import rollbook.run

    if question.endswith("not the first"):
        rollbook.open(path).task("prompts:0")
    yield
    run = rollbook.open(path)
    if question == "reward by step":
        yield run.samples().group_by("step").agg(pl.mean("reward")).collect(engine="streaming")["reward"].sum()
    elif question.startswith("look-up"):
        yield run.task(f"prompts:{task}")["tokens"].list.len().sum()
    else:
        run.report(path.with_suffix(".html"))
        yield run.samples().select(pl.len()).collect().item()


def ask_peer(question: str, path: Path, task: int):
    """For the report it only loads the samples, and makes no page."""
    import torch

    yield
    gc.disable()
    files = sorted(path.with_suffix(".dumps").iterdir(), key=lambda file: int(file.stem))
    steps = (torch.load(file, weights_only=False)["samples"] for file in files)
    if question == "reward by step":
        yield sum(sum(row["reward"] for row in rows) / len(rows) for rows in steps)
    elif question.startswith("look-up"):
        rows = next(islice(steps, task // STEP_GROUPS, None))
        yield sum(row["response_length"] for row in rows if row["group_index"] == task % STEP_GROUPS)
    else:
        yield sum(map(len, steps))


def answer(side: str, question: str, path: str, task: str) -> None:
    asking = (ask_ours if side == "ours" else ask_peer)(question, Path(path), int(task))
    next(asking)
    began = time.perf_counter()
    found, seconds = next(asking), time.perf_counter() - began
    [peak] = [
        line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    ]
    print(json.dumps([round(found, 3), seconds, int(peak) / 1000]))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="build the large archive here, or use the one that is here")
    parser.add_argument("--answer", nargs=4, help="used between this benchmark's own processes")
    options = parser.parse_args()
    if options.answer:
        answer(*options.answer)
        return
    real, tokenizer = generated_text.load()
    results = Results()
    with tempfile.TemporaryDirectory() as scratch:
        tokens, _ = build(small := Path(scratch, "small"), real, tokenizer, len(real) // 16, 16)
        results.add("bytes a token, against straw", bytes_in(small) / tokens, STRAW_BYTES, "B", tokens=tokens)
        results.add(
            "bytes a token, against dumps",
            bytes_in(small) / tokens,
            bytes_in(small.with_suffix(".dumps")) / tokens,
            "B",
        )
        large, size = (options.keep or Path(scratch)) / "large", STEP_GROUPS
        steps = options.samples // (size * generated_text.SAMPLES)
        if not large.exists():
            tokens, seconds = build(large, list(islice(cycle(real), size)), tokenizer, steps, size)
            print(f"{options.samples} samples with {tokens / 1e6:.0f} million tokens were compacted in {seconds:.0f} s")
        for question in ("reward by step", "look-up by task", "look-up by task, not the first", "report"):
            command = [sys.executable, __file__, "--answer"]
            *tries, peer = (
                json.loads(subprocess.check_output([*command, side, question, large, str(steps * size // 2)]))
                for side in [*["ours"] * TRIES, "peer"]
            )
            ours = sorted(tries, key=lambda found: found[1])[TRIES // 2]
            assert ours[0] == peer[0], "the two sides disagree"
            results.add(
                question,
                ours[1],
                peer[1],
                "s",
                slowest=max(it[1] for it in tries),
                megabytes=ours[2],
                peer_megabytes=peer[2],
            )
    results.finish(options.json)


if __name__ == "__main__":
    main()
