import json
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM

import rollbook
from tests.support.commands import Background, assert_clean, command, wait_for
from tests.support.models import reference_logprobs


@pytest.fixture
def run(project):
    return rollbook.create(project / "run", project / "config.toml", {"prompts.path": None, "train.steps": 2})


def test_a_bad_row_fails_the_whole_call_and_a_named_call_can_be_repeated(run):
    with pytest.raises(rollbook.InputError, match=r"nothing was submitted. mine\[1\]: it has no field"):
        run.submit(["fine", {"label": 1}], source="mine")
    with pytest.raises(rollbook.InputError, match="put a single one in a list"):
        run.submit("text")
    assert run.submit(["a", "b"], source="mine") == run.submit(["a", "b"], source="mine") == ["mine:0", "mine:1"]
    assert run.submit(["a"]) != run.submit(["a"])
    assert run.status().submitted == 4


def test_daemons_serve_a_user_s_own_producer_trainer_and_reader(run, project, tiny_model):
    run.submit(["before the start", [{"role": "user", "content": "as messages"}]])
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with ExitStack() as stack:
        daemons = [stack.enter_context(Background(project, role, "run")) for role in ("rollout", "engine", "serve")]
        wait_for(lambda: run.status().live)
        urgent = run.submit([{"prompt": "while live", "label": 1, "topic": "x"}] * 2, priority=1)
        with run.trainer() as trainer:
            trainer.publish(model.named_parameters(), 0, dtype=torch.bfloat16)
            steps = []
            for step in trainer.batches():
                steps.append(step)
                model.to(torch.bfloat16).save_pretrained(project / "own")
                group = step.groups[0]
                expected = reference_logprobs(project / "own", group.prompt_tokens, group.samples[0].tokens)
                assert group.samples[0].logprobs.tolist() == pytest.approx(expected, abs=1e-4)
                model.model.norm.weight.data *= 2
                trainer.publish(model.named_parameters(), step.number, dtype=torch.bfloat16)
        assert [group.task for group in steps[0].groups] == urgent
        assert json.loads(steps[0].groups[0].metadata) == {"topic": "x"}
        for daemon in daemons:
            daemon.process.terminate()
            daemon.finish()
    assert_clean(project / "run", trained=4)

    reading = run.read("mine", limit=1)
    had = [next(reading), next(reading)]
    reading.close()
    again = [group.task for groups in run.read("mine") for group in groups]
    assert (len(again), again[0]) == (3, had[1][0].task)
    assert (list(run.read("mine")), len(next(run.read("another")))) == ([], 4)


def test_the_prompts_command_shows_rows_as_they_will_be_read(tmp_path):
    (tmp_path / "p").write_text('{"Question": "a", "Answer": 1}\n\n"b"\n')
    lines = command(tmp_path, "prompts", "p", "--json").splitlines()
    assert list(map(json.loads, lines)) == [{"prompt": "a", "label": 1}, {"prompt": "b", "label": None}]
    assert "2 of 2 rows cannot be used. p:1" in command(
        tmp_path, "prompts", "p", "--set", "prompts.label_key=x", code=2
    )
