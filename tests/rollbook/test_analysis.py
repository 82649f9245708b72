"""SQL, exports and the report."""

import csv
import json
import shutil
import subprocess
import sys

import pytest
import torch

import rollbook
from tests.support.commands import command
from tests.support.models import make_tokenizer

HOSTILE = [
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "=1+1",
    "-5",
    " @x é",
]
# It can import nothing of ours, and says so if it could.
DUCKDB = """
import sys
sys.modules["rollbook"] = None
import duckdb
print(duckdb.sql(f"SELECT count(*), sum(len(tokens)) FROM '{sys.argv[1]}'").fetchall()[0])
"""


@pytest.fixture
def run(finished):
    return rollbook.open(finished / "runs/config")


@pytest.fixture
def hostile(tmp_path, tiny_model):
    def row(index, text):
        reply = make_tokenizer().encode(text, add_special_tokens=False)
        row = {"group_index": 0, "prompt": HOSTILE[0], "label": HOSTILE[1], "tokens": [1, *reply], "response": text}
        mask, logprobs = [at % 2 for at in range(len(reply))], [-at / 10 for at in range(len(reply))]
        return row | {"response_length": len(reply), "reward": index, "loss_mask": mask, "rollout_log_probs": logprobs}

    torch.save({"samples": [row(*it) for it in enumerate(HOSTILE)]}, tmp_path / "0.pt")
    return rollbook.import_slime(tmp_path / "<b>odd", tmp_path / "0.pt", model=str(tiny_model))


def test_sql_joins_the_tables_and_a_mistake_gets_one_line(run, finished):
    query = (
        "SELECT s.step, count(*) AS n FROM samples s JOIN versions v ON s.step = v.step GROUP BY s.step ORDER BY step"
    )
    printed = command(finished, "sql", "runs/config", query, "--json")
    assert list(map(json.loads, printed.splitlines())) == [{"step": step, "n": 8} for step in range(1, 5)]
    assert "trained" in command(finished, "sql", "runs/config", "SELECT fate FROM tasks")
    for query, message in [
        ("SELECT nope FROM samples", "nope"),
        ("SELECT * FROM x", "tables are samples"),
        ("SELEC", "SELEC"),
    ]:
        with pytest.raises(rollbook.InputError, match=message):
            run.sql(query)


def test_duckdb_reads_every_export_and_the_tables_without_rollbook(run, finished):
    samples = run.samples().collect()
    run.gc()
    assert "Wrote 32 rows" in command(finished, "export", "runs/config", "all.parquet")
    assert run.export(finished / "all.jsonl") == 32
    for path in ("all.parquet", "all.jsonl", "runs/config/tables/*.parquet"):
        printed = subprocess.check_output([sys.executable, "-I", "-c", DUCKDB, path], cwd=finished, text=True)
        assert printed.strip() == str((32, samples["length"].sum()))
    assert run.export(finished / "some.CSV", where="step = 2", columns=["tokens", "reward"]) == 8
    with (finished / "some.CSV").open(encoding="utf-8-sig") as file:
        rows = [(json.loads(row["tokens"]), float(row["reward"])) for row in csv.DictReader(file)]
    assert rows == samples.filter(step=2).select("tokens", "reward").rows()
    assert run.decode(samples["prompt_tokens"][0]).startswith("<s>user:question")
    for options, message in [
        ({"where": "nope > 1"}, "nope"),
        ({"columns": ["nope"]}, "no column nope"),
        ({"table": "x"}, "one of"),
    ]:
        with pytest.raises(rollbook.InputError, match=message):
            run.export(finished / "bad.csv", **options)
    assert not (finished / "bad.csv").exists()


def test_the_best_answers_make_a_fine_tuning_set(hostile, tmp_path):
    assert hostile.export(tmp_path / "best.jsonl", where="reward < 3", best=True, chat=True) == 1
    messages = [{"role": "user", "content": HOSTILE[0]}, {"role": "assistant", "content": "=1+1"}]
    assert json.loads((tmp_path / "best.jsonl").read_text()) == {
        "messages": messages,
        "reward": 2,
        "task_id": "slime:0",
    }


def test_a_reply_that_looks_like_a_formula_stays_text_in_a_spreadsheet(hostile, tmp_path):
    hostile.export(tmp_path / "all.csv")
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == [*HOSTILE[:2], "'=1+1", "-5", "' @x é"]


@pytest.mark.browser
def test_the_report_compares_runs_and_shows_replies_as_text(run, hostile, finished):
    from playwright.sync_api import sync_playwright

    command(finished, "report", "runs/config", hostile.folder.path, "--out", "page.html")
    assert shutil.which("chromium"), "this test needs Chromium on the PATH"
    with sync_playwright() as playwright:
        page, faults, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := (finished / "page.html").as_uri())
        charts = page.locator("svg")
        assert (charts.count(), charts.first.locator("circle").count()) == (6, 5)
        first = run.steps().collect()["reward"][0]
        assert charts.first.locator("title").first.text_content() == f"config, step 1: {first:.3g}"
        assert page.locator(".card", has_text="config: by source").get_by_text("100% of 32").count() == 1
        assert page.locator("#groups details").count() == 8
        page.get_by_role("searchbox").fill("PROMPTS:3")
        assert page.locator("#groups details").count() == 1

        page.get_by_role("searchbox").fill("onerror")
        page.get_by_label("Run").select_option("<b>odd")
        assert page.locator(".reply").all_text_contents() == HOSTILE

        def shades(by):
            page.get_by_label("Colour by").select_option(by)
            return len(
                set(
                    page.locator(".reply")
                    .nth(2)
                    .locator("span")
                    .evaluate_all("all => all.map(it => it.style.background)")
                )
            )

        assert [shades(by) for by in ("logprob", "version", "mask")] == [4, 1, 2]
        assert (page.title(), page.locator("img, b").count()) == ("Rollbook: config, <b>odd", 0)
        assert (faults, requests) == ([], [url])
