"""Agents as processes in real sandboxes, behind the real gateway."""

import psutil
import pytest

from rollbook.schemas.episodes import summary_of
from rollbook.schemas.errors import InputError
from tests.support.episodes import call, contents, stages

ANTHROPIC = """
import anthropic

def solve(task):
    client, messages = anthropic.Anthropic(), task["messages"]
    tools = [{"name": "add", "description": "Add.", "input_schema": {"type": "object", "properties": {}}}]
    with client.messages.stream(model="m", max_tokens=200, messages=messages, tools=tools) as stream:
        first = stream.get_final_message()
    [use] = [block for block in first.content if block.type == "tool_use"]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.messages.create(model="m", max_tokens=200, messages=messages, tools=tools)
    return second.content[0].text + " So 5."
"""
OPENAI = """
import json, sys, openai

client, messages = openai.OpenAI(), [{"role": "user", "content": sys.stdin.read()}]
tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
while True:
    with client.chat.completions.stream(model="m", messages=messages, tools=tools) as stream:
        reply = stream.get_final_completion().choices[0].message
    messages.append(reply)
    if not reply.tool_calls:
        break
    for it in reply.tool_calls:
        total = sum(json.loads(it.function.arguments).values())
        messages.append({"role": "tool", "tool_call_id": it.id, "content": str(total)})
"""
PLAIN = """
import json, os, urllib.request

def ask():
    body = json.dumps({"messages": [{"role": "user", "content": "Go."}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

if __name__ == "__main__":
    print(ask())
"""
SCRIPT = [f"<think>\nhm\n</think>\n\n{call('add', a=1, b=2)}", call("add", a=3, b=2), "It is 5."]


async def test_a_function_on_the_anthropic_client_is_recorded_and_judged_by_what_it_returns(rig):
    rig.write("agent.py", ANTHROPIC)
    rig.engine.script = [SCRIPT[0], "It is 3."]
    [sample] = (await rig.run(function="agent.py:solve")).samples
    assert (sample.text, sample.reward, contents(sample, "tool")) == ("It is 3. So 5.", 1, ["3"])
    assert rig.trained(sample) == f"{SCRIPT[0]}<|im_end|>It is 3.<|im_end|>"


async def test_an_agent_on_the_openai_client_is_taken_over_without_its_turns_being_generated_again(rig):
    rig.write("agent.py", OPENAI)
    rig.engine.script, hung = SCRIPT, rig.hang_at(2, 0)
    async with rig.coordinator():
        async with rig.worker(command="python agent.py"):
            await hung.wait()
        rig.engine.hook, rig.engine.requests = None, []
        async with rig.worker(command="python agent.py"):
            [sample] = (await rig.groups())[0].samples
    assert (len(rig.engine.requests), sample.reward, contents(sample, "tool")) == (1, 1, ["3", "5"])
    assert rig.trained(sample) == "".join(f"{text}<|im_end|>" for text in SCRIPT)
    assert stages(sample) == {"setup": "done", "agent": "done", "reward": "done"}


async def test_an_agent_sees_only_what_it_is_given_and_rewards_see_what_it_leaves(rig):
    rig.write("plain.py", PLAIN)
    rig.write("labels.jsonl", "5")
    rig.write("judge.py", "def judge(episode, messages): return int(episode.files['out/a.txt']) + len(messages)")
    rig.engine.script = ["40"]
    command = f"mkdir out; python plain.py > out/a.txt; ln -s {rig.folder} out/link; ls . {rig.folder}; cat task.json"
    row, settings = {"repo": "shown", "answer": "SECRET"}, {"reward.name": "judge.py:judge"}
    [sample] = (await rig.run(settings, row, command=command, columns="repo", collect="out/**/*,out/link/*")).samples
    summary = summary_of(sample.episode)
    assert (sample.reward, list(summary.files)) == (42, ["out/a.txt"])
    assert [word in summary.output for word in ("shown", "SECRET", "labels.jsonl")] == [True, False, False]


@pytest.mark.parametrize(
    ("failure", "cause"), [("echo oops >&2; exit 3", "exit code 3: oops"), ("sleep 9871", "more than 5 s")]
)
async def test_an_agent_that_fails_or_hangs_marks_only_its_sample_and_leaves_no_process(rig, failure, cause):
    rig.write("plain.py", PLAIN)
    rig.engine.script = lambda prompt: "fail" if len(rig.engine.requests) == 1 else "5"
    command = f"setsid sleep 9871 & if python plain.py | grep fail; then {failure}; fi"
    group = await rig.run({"rollout.samples": 2}, command=command, seconds=5)
    [failed] = [sample for sample in group.samples if sample.reward != 1]
    assert (failed.reward, cause in failed.error, rig.trained(failed)) == (None, True, "fail<|im_end|>")
    assert not [it for it in psutil.process_iter(["cmdline"]) if it.info["cmdline"] == ["sleep", "9871"]]


async def test_an_agent_that_crashes_on_the_limit_is_scored_as_it_stands(rig):
    rig.write("plain.py", PLAIN)
    rig.engine.script = ["5"]
    [sample] = (await rig.run(command="python plain.py && python plain.py", max_turns=1)).samples
    assert (sample.reward, sample.finish_reason, stages(sample)["agent"]) == (1, "length", "limit")


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        ({"function": "agent.py:solve"}, "cannot be loaded in its sandbox.*No module named 'plain'"),
        ({"function": "missing.py:solve"}, "there is no file"),
        ({"command": "true", "files": "../*"}, "must lie within"),
        ({"command": "echo 'a"}, "not a whole command line"),
    ],
)
async def test_an_agent_that_cannot_start_is_refused_before_the_run(rig, agent, cause):
    rig.write("plain.py", PLAIN)
    rig.write("agent.py", "import plain")
    with pytest.raises(InputError, match=cause):
        await rig.run(**agent)
