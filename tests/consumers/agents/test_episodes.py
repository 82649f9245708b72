"""Token bookkeeping, seen through custom rollouts."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollbook.consumers.models import loading
from rollbook.consumers.trainer import losses, rows
from rollbook.consumers.trainer.teachers.local import score_rows
from rollbook.pipeline import packs
from rollbook.schemas.episodes import summary_of
from tests.support import runs
from tests.support.episodes import Rig, contents, stages, tokenizer_for
from tests.support.models import ARCHITECTURES, weights_of
from tests.support.queues import version

ROLLOUTS = """
import builtins

def user(text):
    return {"role": "user", "content": text}

async def talk(task, episode):
    messages = task.messages
    for turn in range(task.metadata.get("turns", 3)):
        reply = await episode.chat(messages)
        echoed = {"role": "assistant", "content": reply.message["content"] + " "}
        messages += [echoed, {"role": task.metadata.get("role", "user"), "content": f"OUTPUT {turn}"}]
        if turn == 1 and hasattr(builtins, "between_turns"):
            await builtins.between_turns()

async def forget(task, episode):
    first = await episode.chat(task.messages)
    second = await episode.chat([*task.messages, first.message, user("More.")])
    await episode.chat([user("In short."), second.message, user("Again.")])
    episode.reward = task.index

async def fan_out(task, episode):
    root = await episode.generate(task.tokens)
    answers = [await episode.generate(root, "<|im_end|> next", [7], stop=["c"]) for _ in range(3)]
    episode.state["texts"] = [it.text for it in answers]
    return answers[:2]

async def vote(task, episode):
    first, second = [await episode.chat(task.messages) for _ in range(2)]
    return await episode.chat([*task.messages, first.message, user("More.")])

async def insist(task, episode):
    while True:
        try:
            await episode.chat(task.messages)
        except Exception:
            pass
        if task.index:
            return

async def broken(task, episode):
    if task.index:
        await episode.generate([10**6])
    await episode.generate("Say")
"""


@pytest.fixture(autouse=True)
def rollouts(rig):
    rig.write("own.py", ROLLOUTS)


def holds(tokens, part):
    return "".join(map(chr, part)) in "".join(map(chr, tokens))


@pytest.mark.parametrize(("template", "eos", "starts"), [("qwen3", "<|im_end|>", 0), ("llama3_1", "<|eot_id|>", 1)])
async def test_odd_splits_and_an_abort_inside_a_character_reach_the_next_turn_and_the_batch(rig, template, eos, starts):
    rig = Rig(rig.store, rig.folder, tokenizer := tokenizer_for(template, eos))
    said, aborted = [*tokenizer.convert_tokens_to_ids(["un", "der"]), *tokenizer.encode("€")], []
    assert (len(said), len(tokenizer.encode("under"))) == (5, 1)

    async def hook(turn, at):
        return "abort" if at == 3 and not aborted and not aborted.append(at) else None

    rig.engine.script, rig.engine.hook = [said], hook
    group = await rig.run(rollout="own.py:talk")
    [row] = rows.rows_of([group], losses.standardised)
    assert (rig.engine.requests[1].draws[0].tokens, contents(row.sample, "assistant")) == (said[:3], ["under€"] * 3)
    assert row.sample.tokens[row.sample.loss_mask()].tolist() == [*said, tokenizer.eos_token_id] * 3
    assert holds(rig.engine.requests[2].prompt, said)
    assert [*row.prompt, *row.sample.tokens[:-6]] == rig.engine.requests[-1].prompt
    assert rig.engine.requests[-1].prompt.count(tokenizer.bos_token_id) == starts


async def test_reasoning_that_the_template_and_the_agent_drop_stays_as_it_was_sampled(rig):
    rig.engine.script = [f"<think>\nthought {n}\n</think>\n\nreply {n}" for n in range(3)]
    [sample] = (await rig.run(rollout="own.py:talk")).samples
    assert "thought 0" not in rig.tokenizer.apply_chat_template(json.loads(sample.messages), tokenize=False)
    assert rig.trained(sample) == "".join(f"{text}<|im_end|>" for text in rig.engine.script)
    assert sample.own_prompt is None


async def test_a_rewritten_history_is_another_sample_of_the_same_rollout(rig):
    odd = rig.tokenizer.convert_tokens_to_ids(["un", "der"])
    rig.engine.script = lambda prompt: "5" if "Again" in prompt else odd if "More" in prompt else "first"
    group = await rig.run({"rollout.samples": 2}, rollout="own.py:forget")
    assert [(it.index, it.rollout, it.reward) for it in group.samples] == [(0, 0, 1), (1, 0, 1), (2, 1, 2), (3, 1, 2)]
    before, after = group.samples[:2]
    assert (rig.trained(before), rig.trained(after)) == ("first<|im_end|>under<|im_end|>", "5<|im_end|>")
    assert holds(after.own_prompt, odd)
    assert "Go." not in rig.tokenizer.decode(after.own_prompt)
    batch = rows.rows_of([group], lambda rewards: [it - sum(rewards) / len(rewards) for it in rewards])
    assert {(row.sample.rollout, row.advantage) for row in batch} == {(0, -0.5), (1, 0.5)}
    assert rows.totals(batch) == (2 * (9 + 2), 2, 1.5)


async def test_of_two_replies_that_read_alike_the_one_with_the_same_reasoning_goes_on(rig):
    rig.engine.script = lambda prompt: f"<think>{len(rig.engine.requests)}</think>5"
    unused, chosen = (await rig.run(rollout="own.py:vote")).samples
    assert (rig.trained(unused), chosen.text) == ("", "<think>3</think>5")
    assert rig.trained(chosen) == "<think>1</think>5<|im_end|><think>3</think>5<|im_end|>"


async def test_a_rollout_that_ignores_its_limit_ends_at_its_deadline(rig):
    rig.engine.script = ["5"]
    late, good = (await rig.run({"rollout.samples": 2}, rollout="own.py:insist", max_turns=1, seconds=1)).samples
    assert ("agent.seconds" in late.error, good.reward) == (True, 1)


async def test_shared_turns_are_trained_once_and_turns_that_are_not_returned_never(rig):
    rig.engine.script = lambda prompt: "abcdef" if "next" in prompt else "root"
    group = await rig.run(rollout="own.py:fan_out")
    assert list(map(rig.trained, group.samples)) == ["", "abc", "root<|im_end|>abc"]
    assert summary_of(group.samples[-1].episode).state == {"texts": ["ab"] * 3}
    assert len({request.draws[0].seed for request in rig.engine.requests}) == 4
    assert group.samples[-1].tokens.tolist().count(rig.tokenizer.eos_token_id) == 1


async def test_a_rollout_that_raises_marks_only_its_own_sample(rig):
    rig.engine.script = lambda prompt: "5"
    good, bad = (await rig.run({"rollout.samples": 2}, rollout="own.py:broken")).samples
    assert (good.reward, bad.reward, len(bad.tokens), stages(bad)) == (1, None, 0, {"rollout": "failed"})
    assert "the model has only the tokens from 0 to" in bad.error


async def test_the_bytes_saved_grow_with_the_tokens(rig, monkeypatch):
    written, write = [], packs.write
    monkeypatch.setattr(packs, "write", lambda *given, **named: written.extend(given[1]) or write(*given, **named))
    rig.engine.script = lambda prompt: "twenty tokens or so."
    group = await rig.run(row={"turns": 40}, rollout="own.py:talk", max_turns=40)
    assert sum(it.tokens for it in written) == rig.engine.tokens_made + 2 * group.tokens


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
async def test_the_trainer_gives_each_token_its_recorded_logprob_under_its_recorded_version(rig, template, monkeypatch):
    rig = Rig(rig.store, rig.folder, tokenizer := tokenizer_for(template))
    config = AutoConfig.for_model("llama", **ARCHITECTURES["llama"], vocab_size=len(tokenizer), initializer_range=0.2)
    folders = [rig.folder / "0", rig.folder / "1"]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    monkeypatch.setattr(runs, "FACTS", rig.facts)
    async with runs.local_engine(folders[0]) as rig.engine:
        update = lambda: rig.engine.install(weights_of(folders[1]), version(1))  # noqa: E731
        monkeypatch.setattr("builtins.between_turns", update, raising=False)
        settings = {"rollout.max_new_tokens": 6, "rollout.temperature": 0.7}
        group = await rig.run(settings, {"role": "tool"}, rollout="own.py:talk")
    [row] = rows.rows_of([group], losses.standardised)
    sample, mask = row.sample, row.sample.loss_mask()
    models = [loading.build(it, weights_of(it), torch.float32, torch.device("cpu")) for it in folders]
    scores = np.stack([score_rows(model, [row], 0.7, padded=True).detach().numpy() for model in models])
    versions = np.repeat([span.version for span in sample.versions], [span.length for span in sample.versions])
    assert versions[mask].tolist() == [0] * 12 + [1] * 6
    assert scores[versions, range(len(mask))][mask] == pytest.approx(sample.logprobs[mask], abs=2e-4)
    assert scores[1 - versions, range(len(mask))][mask] != pytest.approx(sample.logprobs[mask], abs=0.1)
    assert all(f"OUTPUT {turn}" in tokenizer.decode(sample.tokens[~mask]) for turn in (0, 1))
