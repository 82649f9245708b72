import json
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import pytest
from msgspec.structs import replace

import rollbook
from rollbook.pipeline import compaction, journal, moment, packs
from rollbook.schemas import events
from rollbook.schemas.records import Claim, Result
from tests.support.commands import command
from tests.support.models import make_tokenizer


@pytest.fixture
def run(finished):
    return rollbook.open(finished / "runs/config")


def test_samples_have_a_value_for_each_token_and_a_place_in_a_step(run):
    samples, tokenizer = run.samples().collect(), make_tokenizer()
    assert dict(samples["step"].value_counts().rows()) == dict.fromkeys(range(1, 5), 8)
    for row in samples.iter_rows(named=True):
        length = len(row["tokens"])
        assert (len(row["logprobs"]), row["loss_mask"]) == (length, [True] * length)
        assert (row["versions"], row["fate"], row["lag"]) == ([row["step"] - 1] * length, "trained", 0)
        assert row["finish_reason"] == ("stop" if row["tokens"][-1] == 0 else "length")
        assert row["reward"] == sum(token % 2 for token in row["tokens"]) / length
        assert json.loads(row["prompt"]) in tokenizer.decode(row["prompt_tokens"])
    rewards = samples.group_by("step").agg(pl.mean("reward")).sort("step")["reward"]
    assert run.steps().collect()["reward"].to_list() == pytest.approx(rewards.to_list())
    assert run.tasks().collect()["fate"].to_list() == ["trained"] * 8


@pytest.mark.parametrize(
    "query",
    [
        lambda frame: frame.filter(pl.col("step") == 3).select("tokens"),
        lambda frame: frame.filter(pl.col("step") > 2).head(5),
        lambda frame: frame.head(11).filter(pl.col("sample_index") == 1),
        lambda frame: frame.slice(9, 6).select("versions", "task_id"),
        lambda frame: frame.filter(task_id="prompts:5"),
        lambda frame: frame.filter(pl.col("reward") > 0.5, pl.col("text").str.len_bytes() > 9),
        lambda frame: frame.tail(3),
        lambda frame: frame.select(pl.len()),
    ],
)
def test_a_lazy_query_gives_what_an_eager_one_does(run, monkeypatch, query):
    expected = query(run.samples().collect())
    monkeypatch.setattr(moment, "CHUNK_GROUPS", 2)
    assert query(run.samples()).collect().equals(expected)
    monkeypatch.setattr(compaction, "TABLE_CHUNKS", 3)
    assert run.gc().compacted == 8
    assert query(run.samples()).collect().equals(expected)


def first(run, pattern):
    return min(run.folder.path.glob(pattern))


def flip(path):
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)


def sql(run, statement):
    with closing(sqlite3.connect(run.folder.journal, isolation_level=None)) as connection:
        connection.execute(statement)


def forge(run, make):
    """Append events that no coordinator would."""
    with run.folder.log(write=True) as log:
        past = list(journal.events(log))
        journal.Writer(log, journal.START, lambda entry: None).commit(make(past))


def last(past, kind):
    return [event for event in past if isinstance(event, kind)][-1]


def with_other_prompt(run, past):
    [group] = packs.read(run.folder.store, [last(past, events.Accepted).result.group])
    [ref] = packs.write(run.folder.store, [replace(group, task="new:0", prompt_tokens=group.prompt_tokens[1:])])
    prompt = last(past, events.Submitted).prompts[0]
    leased = events.Leased("w", "r", [Claim("new:0", 99)])
    return [events.Submitted("new", 0, [prompt], ""), leased, events.Accepted(8, Result(99, ref))]


DAMAGE = {
    "arrow does not match its hash": lambda run: flip(first(run, "packs/*")),
    "arrow is missing": lambda run: first(run, "packs/*").unlink(),
    "anchor.safetensors does not match": lambda run: flip(first(run, "versions/*anchor*")),
    "delta.safetensors": lambda run: flip(first(run, "versions/*delta*")),
    "checkpoints/000003.safetensors does not match": lambda run: flip(first(run, "checkpoints/*")),
    "journal.sqlite is missing": lambda run: run.folder.journal.unlink(),
    "lacks record 5": lambda run: sql(run, "DELETE FROM log WHERE offset = 5"),
    "journal.sqlite does not match its hash": lambda run: sql(run, "UPDATE log SET record = x'00' WHERE offset = 5"),
    "journal.sqlite was cut": lambda run: sql(run, "DELETE FROM log WHERE offset = (SELECT max(offset) FROM log)"),
    "journal.sqlite ends at step": lambda run: sql(run, "DELETE FROM log WHERE offset > 9"),
    "became trained while it was trained": lambda run: forge(
        run, lambda past: [replace(last(past, events.Batched), step=5)]
    ),
    "step 5 has 0 groups, not 2": lambda run: forge(run, lambda past: [events.Batched(5, [])]),
    "another prompt than was submitted": lambda run: forge(run, lambda past: with_other_prompt(run, past)),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_the_audit_finds(run, problem):
    DAMAGE[problem](run)
    assert problem in "\n".join(run.audit().problems)


def test_damage_fails_the_audit_command_and_any_reading_of_it(run, finished):
    flip(first(run, "packs/*"))
    assert len(json.loads(command(finished, "audit", run.folder.path, "--json", code=1))["problems"]) == 1
    with pytest.raises(Exception, match="does not match its hash"):
        run.samples().collect()


def test_a_run_needs_nothing_outside_its_folder_to_be_read(run, tmp_path):
    before = run.samples().collect()
    moved = rollbook.open(shutil.move(run.folder.path, tmp_path / "moved"))
    for disposable in ("live", "logs"):
        shutil.rmtree(tmp_path / "moved" / disposable)
    assert moved.samples().collect().equals(before)
    assert (moved.audit().problems, moved.status().step) == ([], 4)


def test_a_later_format_is_refused_and_not_misread(run):
    manifest = run.folder.path / "run.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(rollbook.InputError, match="format 2; upgrade Rollbook"):
        rollbook.open(run.folder.path)
