import polars as pl

from rollbook.pipeline.archive import SAMPLES
from rollbook.pipeline.evaluation_frame import evaluations
from rollbook.schemas.records import Scoring


def frame(tasks):
    """`tasks` gives each task's fate, with the rewards of its samples."""
    fates = pl.LazyFrame(
        [(task, fate) for task, (fate, _) in tasks.items()], {"task_id": str, "fate": str}, orient="row"
    )
    rows = [(task, *pair, [7, 7]) for task, (_, rewards) in tasks.items() for pair in enumerate(rewards)]
    rows += rows[2:3]  # an episode that branched
    samples = pl.LazyFrame(
        rows, {name: SAMPLES[name] for name in ("task_id", "rollout", "reward", "versions")}, orient="row"
    )
    return evaluations(fates, samples, Scoring((1, 2))).collect()


def test_only_finished_evaluations_have_rows_in_order_of_step():
    found = frame(
        {
            "prompts:0": ("trained", [1.0, 1.0]),
            "eval-aime-24-10:0": ("filtered", [1.0, 0.0]),
            "eval-aime-24-10:1": ("filtered", [0.0, None]),
            "eval-aime-24-10:2": ("dead", []),
            "eval-aime-24-9:0": ("dead", []),
            "eval-running-10:0": ("filtered", [1.0, 1.0]),
            "eval-running-10:1": ("leased", []),
            "eval-withdrawn-10:0": ("filtered", [1.0, 1.0]),
            "eval-withdrawn-10:1": ("filtered", []),
        }
    )
    assert found.rows() == [
        ("aime-24", 9, None, 1, 1, 0, 0, None, None, None),
        ("aime-24", 10, 7, 3, 1, 4, 1, 0.25, 0.25, 1),
    ]


def test_a_run_with_no_evaluations_gives_the_columns_and_no_rows():
    found = frame({})
    assert (len(found), found.columns[:3], found.columns[-2:]) == (0, ["name", "step", "version"], ["pass@1", "pass@2"])
