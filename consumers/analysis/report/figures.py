"""What the report shows of one run. Samples are streamed, and only a small row for each group is kept."""

from collections.abc import Sequence
from typing import Any

import msgspec
import polars as pl

from rollbook.consumers.analysis import queries
from rollbook.consumers.analysis.report.conversations import conversation, outline
from rollbook.pipeline import archive, tallies, texts
from rollbook.pipeline.evaluation_frame import evaluations
from rollbook.pipeline.moment import Moment
from rollbook.schemas.manifest import Manifest

_POINTS = 500  # on a chart; more steps are averaged
_BINS = 8
_LISTED = 12  # sources, and reasons
_PROMPTS = 100  # at each end of the pass rates
_BROWSED_TOKENS = 400_000
_SHOWN_CHARACTERS = 4000
_CONVERSATION_CHARACTERS = 6_000_000  # shared evenly by those of a run
_OF_STEP = ("mismatch", "clip_fraction", "seconds", "waited_seconds", "delta_bytes")


def figures(name: str, manifest: Manifest, now: Moment, browsed: int, where: str | None) -> dict[str, Any]:
    samples, tasks = archive.samples(now), archive.tasks(now).collect().lazy()
    measured = samples.filter(~pl.col("task_id").str.starts_with(tallies.PREFIX))
    groups, steps = _groups(measured), archive.steps(now.accounts.versions).collect()
    origin = manifest.origin
    return {
        "name": name,
        "model": manifest.config.model,
        "origin": origin and f"{origin.kind} of {origin.source.rpartition('/')[2]} at step {origin.step}",
        "settings": {key: str(value) for key, value in manifest.config.flat().items() if value not in (None, ())},
        "step": now.accounts.step,
        "samples": groups["samples"].sum(),
        "tokens": groups["tokens"].sum(),
        "errors": (groups["rollouts"] - groups["scored"]).sum(),
        "steps": _by_step(groups, steps),
        "evaluations": evaluations(tasks, samples, manifest.config.evaluation.scoring())
        .select("name", "step", "reward")
        .collect()
        .rows(),
        **_fates(tasks),
        "time": _time(groups, steps),
        "bias": _bias(measured, groups),
        **_pass_rates(samples, groups),
        "accepted": now.accounts.accepted,
        "groups": _browsed(samples, now, browsed, where),
    }


def _groups(samples: pl.LazyFrame) -> pl.DataFrame:
    named = pl.col("metadata").str.json_path_match("$.data_source")
    first = samples.filter(sample_index=0).select(
        *("sequence", "step", "lag", "fate", "generate_seconds", "reward_seconds"),
        key=pl.col("prompt").hash(),
        source=pl.coalesce(named, pl.col("origin").str.replace(r"[:@\[]\d+\]?$", "")),
    )
    # The samples of an episode that branched share one reward, which counts once.
    rollouts = samples.group_by("sequence", "rollout").agg(
        pl.max("reward"), samples=pl.len(), tokens=pl.col("length").cast(pl.Int64).sum()
    )
    sums = rollouts.group_by("sequence").agg(
        samples=pl.sum("samples"),
        rollouts=pl.len(),
        scored=pl.count("reward"),
        passed=(pl.col("reward") > 0).sum(),
        reward=pl.sum("reward"),
        tokens=pl.sum("tokens"),
    )
    return first.collect(engine="streaming").join(sums.collect(engine="streaming"), "sequence")


def _by_step(groups: pl.DataFrame, steps: pl.DataFrame) -> dict[str, list[Any]]:
    trained = (
        groups.drop_nulls("step").group_by("step").agg(pl.sum("samples", "scored", "reward", "tokens"), pl.mean("lag"))
    )
    found = trained.join(steps.select("step", *_OF_STEP), "step", how="left").sort("step")
    found = found.select(
        *("step", "lag", "mismatch", "clip_fraction", "delta_bytes"),
        reward=pl.col("reward") / pl.col("scored"),
        length=pl.col("tokens") / pl.col("samples"),
        throughput=pl.col("tokens") / (pl.col("seconds") + pl.col("waited_seconds")),
    ).fill_nan(None)
    span = -(-len(found) // _POINTS) or 1
    return (
        found.group_by((pl.col("step") - 1).floordiv(span).alias("point"), maintain_order=True)
        .mean()
        .to_dict(as_series=False)
    )


def _fates(tasks: pl.LazyFrame) -> dict[str, Any]:
    found = tasks.select("fate", "reason").collect()
    ended = found.filter(pl.col("fate").is_in(["filtered", "stale", "dead"]))
    kinds = ended.group_by("fate", pl.col("reason").str.replace_all(r"\d+", "0").alias("kind")).agg(
        pl.first("reason"), pl.len()
    )
    return {
        "fates": dict(found["fate"].value_counts().rows()),
        "reasons": kinds.sort("len", "reason", descending=[True, False])
        .select("fate", "reason", "len")
        .head(_LISTED)
        .rows(),
    }


def _time(groups: pl.DataFrame, steps: pl.DataFrame) -> dict[str, Any]:
    return {
        "trainer": {"training": steps["seconds"].sum(), "waiting for a batch": steps["waited_seconds"].sum()},
        "group": {
            "generating": groups["generate_seconds"].mean() or 0,
            "scoring": groups["reward_seconds"].mean() or 0,
        },
    }


def _bias(samples: pl.LazyFrame, groups: pl.DataFrame) -> dict[str, list[tuple[Any, ...]]]:
    """Samples that were generated against those trained on. Those still waiting for a batch count as neither."""
    settled = samples.filter(pl.col("fate") != "ready")
    trained = pl.col("fate") == "trained"
    sources = groups.filter(pl.col("fate") != "ready").group_by("source")
    by_source = sources.agg(generated=pl.sum("samples"), trained=pl.col("samples").filter(trained).sum())
    return {
        "length": _binned(settled, "length", trained),
        "reward": _binned(settled.drop_nulls("reward"), "reward", trained),
        "source": by_source.sort("generated", "source", descending=[True, False]).head(_LISTED).rows(),
    }


def _binned(samples: pl.LazyFrame, name: str, trained: pl.Expr) -> list[tuple[Any, ...]]:
    value = pl.col(name).cast(pl.Float64)
    low, high = samples.select(low=value.min(), high=value.max()).collect(engine="streaming").row(0)
    place = ((value - (low or 0)) / (((high or 0) - (low or 0)) or 1) * _BINS).floor().clip(0, _BINS - 1)
    bins = samples.group_by(place.alias("bin")).agg(
        low=value.min(), high=value.max(), all=pl.len(), trained=trained.sum()
    )
    rows = bins.collect(engine="streaming").sort("bin").drop("bin").rows()
    return [(f"{low:.5g}" if low == high else f"{low:.5g} to {high:.5g}", *counts) for low, high, *counts in rows]


def _pass_rates(samples: pl.LazyFrame, groups: pl.DataFrame) -> dict[str, Any]:
    prompts = (
        groups.group_by("key")
        .agg(pl.min("sequence"), pl.sum("scored", "passed", "reward"))
        .filter(pl.col("scored") > 0)
    )
    prompts = prompts.with_columns(rate=pl.col("passed") / pl.col("scored"), mean=pl.col("reward") / pl.col("scored"))
    prompts = prompts.sort("rate", "mean", "sequence")
    ends = prompts if len(prompts) <= 2 * _PROMPTS else pl.concat([prompts.head(_PROMPTS), prompts.tail(_PROMPTS)])
    wanted = samples.filter(pl.col("sequence").is_in(ends["sequence"].implode()), sample_index=0)
    shown = dict(wanted.select("sequence", "prompt").collect().rows())
    rate = prompts["rate"]
    bands = {"0": rate == 0, "under ⅓": (rate > 0) & (rate < 1 / 3), "⅓ to ⅔": rate.is_between(1 / 3, 2 / 3)}
    bands |= {"over ⅔": (rate > 2 / 3) & (rate < 1), "1": rate == 1}
    return {
        "pass_rates": {name: band.sum() for name, band in bands.items()},
        "prompts": [
            (_readable(shown[at])[-300:], *rest)
            for at, *rest in ends.select("sequence", "scored", "rate", "mean").rows()
        ],
    }


def _browsed(samples: pl.LazyFrame, now: Moment, count: int, where: str | None) -> list[dict[str, Any]]:
    """Groups spread evenly over the run, as many as the page has room for."""
    matching = queries.where(samples, where).select("sequence").unique()
    sizes = samples.group_by("sequence").agg(pl.col("length").cast(pl.Int64).sum()).join(matching, "sequence")
    found = sizes.collect(engine="streaming").sort("sequence")
    count = min(count, len(found), max(1, _BROWSED_TOKENS * len(found) // max(1, int(found["length"].sum()))))
    chosen = [found["sequence"][place * (len(found) - 1) // max(1, count - 1)] for place in range(count)]
    rows = samples.filter(pl.col("sequence").is_in(chosen)).drop("routed_experts", "prompt_tokens").collect()
    decoder = texts.decoder(now.store)
    room = _CONVERSATION_CHARACTERS // max(1, rows["messages"].count())
    return [_group(members.to_dicts(), decoder, room) for members in rows.partition_by("sequence")]


def _group(rows: Sequence[dict[str, Any]], decoder: texts.Decoder | None, room: int) -> dict[str, Any]:
    def sample(row: dict[str, Any]) -> dict[str, Any]:
        return {
            **{key: row[key] for key in ("reward", "error", "finish_reason", "versions", "rollout")},
            "conversation": row["messages"] and conversation(row["messages"], room),
            "episode": row["episode"] and outline(row["episode"]),
            "pieces": decoder.pieces(row["tokens"]) if decoder else [f"{token} " for token in row["tokens"]],
            "logprobs": [round(logprob, 3) for logprob in row["logprobs"]],
            "mask": list(map(int, row["loss_mask"])),
            "text": None if decoder else row["text"],
        }

    return {
        **{key: rows[0][key] for key in ("task_id", "fate", "reason", "step")},
        **{key: _readable(rows[0][key])[-_SHOWN_CHARACTERS:] for key in ("prompt", "label")},
        "samples": list(map(sample, rows)),
    }


def _readable(stored: str) -> str:
    value = msgspec.json.decode(stored)
    if isinstance(value, list) and all(isinstance(it, dict) and "role" in it for it in value):
        return "\n".join(f"{message['role']}: {message.get('content')}" for message in value)
    return value if isinstance(value, str) else "" if value is None else stored
