import json
import shutil

import msgspec
import numpy as np
import pytest

import rollbook
from rollbook.consumers.analysis import slime
from rollbook.consumers.analysis.report.conversations import conversation
from rollbook.schemas.episodes import StageRecord, Summary
from rollbook.schemas.samples import Group, MaskSpan, Sample, VersionSpan
from tests.support.models import make_tokenizer
from tests.support.scripted_chat import call, reply, result

MARKUP = "</script><img src=x onerror=\"document.title='run'\">"
QUESTION = [{"role": "system", "content": "Use the tools."}, {"role": "user", "content": "What is 1 + 2?"}]
SOLVED = [
    *QUESTION,
    reply("", call("a", a=1, b=2), call("b", MARKUP), reasoning="I should add.").message,
    *(result("a", "3"), result("b", MARKUP, "other")),
    reply("It is 3.").message,
]


def sample(index, rollout, messages, summary, reward=None):
    tokens = np.array(make_tokenizer().encode("1+2=3" if reward is not None else ""), np.int32)
    spans = ([VersionSpan(0, 0, len(tokens))], [MaskSpan(True, len(tokens))]) if len(tokens) else ([], [])
    texts = {"messages": messages and json.dumps(messages), "episode": msgspec.json.encode(summary).decode()}
    logprobs = np.full(len(tokens), -0.5, np.float32)
    return Sample(index, 0, tokens, logprobs, *spans, "stop", reward, error=summary.error, rollout=rollout, **texts)


@pytest.fixture
def episodes(tmp_path, tiny_model, monkeypatch):
    """A run of one group: an episode that branched and passed, one that did not pass, and one that failed."""
    done = Summary(3, stages=[StageRecord("agent", "done", 1.5)], restarts=["its worker was lost"])
    failed = Summary(0, stages=[StageRecord("agent", "timeout", 60, MARKUP)], error="out of time", output="Traceback")
    samples = [
        sample(0, 0, [*QUESTION, reply("Let me see.").message], done, 1.0),
        sample(1, 0, SOLVED, done, 1.0),
        sample(2, 1, [*QUESTION, reply("4").message], Summary(1), 0.0),
        sample(3, 2, None, failed),
    ]
    group = Group("", np.array([1], np.int32), samples, json.dumps(QUESTION))
    monkeypatch.setattr(slime, "read", lambda *_: slime.Dump([group], ["0.pt:0"]))
    (tmp_path / "0.pt").touch()
    return rollbook.import_slime(tmp_path / "agents", tmp_path / "0.pt", model=str(tiny_model))


@pytest.mark.browser
def test_the_report_shows_episodes_by_turn_and_counts_each_once(episodes, tmp_path):
    from playwright.sync_api import sync_playwright

    episodes.report(tmp_path / "page.html")
    assert shutil.which("chromium"), "this test needs Chromium on the PATH"
    with sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("table").first.locator("td").all_text_contents()[-2:] == ["1", "0.5 → 0.5"]
        assert "rewards 1 0 none ·" in page.locator("summary").text_content()
        assert [title.rsplit(", ", 2)[0] for title in page.locator(".episode").all_text_contents()] == [
            "Episode 0, branch 1 of 2: reward 1, 3 turns",
            "Episode 0, branch 2 of 2: reward 1, 3 turns",
            "Episode 1: reward 0, 1 turn",
            "Episode 2: error: out of time, 0 turns",
        ]
        assert page.locator(".pane").nth(2).locator(".line > *").all_text_contents() == [
            *("system", "Use the tools.", "user", "What is 1 + 2?", "turn 1: reasoning", "I should add."),
            *("turn 1: calls add", '{"a":1,"b":2}', f"turn 1: calls {MARKUP}", "{}"),
            *("result of add", "3", "result of other", MARKUP, "turn 2: assistant", "It is 3."),
        ]
        stages = set(page.locator(".stage").all_text_contents())
        assert stages == {"restarted: its worker was lost", "agent: done, 1.5 s", f"agent: timeout, 60 s, {MARKUP}"}
        for words, found in [("should add", 1), ("should not", 0)]:
            page.get_by_role("searchbox").fill(words)
            assert page.locator("#groups details").count() == found
        assert (page.title(), page.locator("img").count(), faults) == ("Rollbook: agents", 0, [])


@pytest.mark.parametrize("room", [1000, 20_000, 6_000_000])
def test_a_long_conversation_keeps_its_ends_within_its_room(room):
    turn = [reply("x" * 5000, call("a")).message, result("a", "y" * 5000)]
    lines = conversation(json.dumps([*QUESTION, *turn * 400, reply("the end").message]), room)
    assert sum(len(line.label + line.text) for line in lines) <= 1.2 * min(room, 2_000_000)
    assert (lines[0].text, lines[-1]) == ("Use the tools.", ("said", "turn 401: assistant", "the end"))
    assert [line.text for line in lines if line.kind == "gap"] == [f"{1203 - len(lines) + 1} more parts are not shown"]
