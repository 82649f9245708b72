import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.sglang import staging
from rollbook.consumers.engines.sglang.client import label
from rollbook.consumers.rollout.drafts import Draft
from tests.support.models import VOCABULARY, make_model, reference_logprobs
from tests.support.queues import until
from tests.support.runs import collect, logprobs_of, tokens_of
from tests.support.sglang import attached, checksums, llama_checksums, server, without_pinned_memory

pytestmark = pytest.mark.sglang
PROMPT = [1, 40, 41, 42]


@pytest.fixture
async def rig(sglang_server, tiny_model, tmp_path):
    async with attached(sglang_server, tiny_model, tmp_path) as rig:
        yield rig


async def assert_holds_the_trainer_s_weights(rig):
    [found] = await checksums(rig.direct)
    assert len(found) == 14
    assert found == llama_checksums(rig.tensors, found)


async def assert_in_place_equals_a_reload(rig, ranks=1):
    for _ in range(2):
        before = await checksums(rig.direct)
        assert await rig.step() == "in place"
    patched = await checksums(rig.direct)
    body = {"model_path": str(rig.mirror.folder), "weight_version": label(rig.writer.newest)}
    await rig.direct.command("update_weights_from_disk", body)
    assert patched == await checksums(rig.direct)
    assert len(patched) == ranks
    assert all(was != now for was, now in zip(before, patched, strict=True))
    pieces = (await collect(rig.engine, Request(PROMPT, [Draw(0, 1, [], 6)])))[0]
    expected = reference_logprobs(rig.mirror.folder, PROMPT, tokens_of(pieces))
    assert logprobs_of(pieces) == pytest.approx(expected, abs=1e-3)
    return patched


async def test_sparse_changes_are_made_in_place_and_dense_ones_from_disk(rig):
    await assert_holds_the_trainer_s_weights(rig)
    for share, route in [(0.02, "in place"), (1, "from disk"), (0.02, "in place")]:
        assert await rig.step(share) == route
        await assert_holds_the_trainer_s_weights(rig)


async def test_an_engine_that_is_several_versions_behind_takes_them_in_one_pause(rig, monkeypatch):
    monkeypatch.setattr(staging, "_BATCH_BYTES", 2000)
    async with asyncio.TaskGroup() as group:
        for _ in range(4):
            group.create_task(rig.publish(0.05))
    await rig.serving()
    assert rig.attendant.last_update.route == "in place"
    await assert_holds_the_trainer_s_weights(rig)


async def test_without_the_plugin_it_reloads_the_mirror(tiny_model, tmp_path, caplog):
    with server(tiny_model, tmp_path, environment={"SGLANG_PLUGINS": "none"}) as launched:
        async with attached(launched, tiny_model, tmp_path) as rig:
            for _ in range(2):
                assert await rig.step() == "from disk"
                await assert_holds_the_trainer_s_weights(rig)
    assert "no weight-update handler" in caplog.text


async def test_a_cached_system_prompt_is_not_reused_after_an_update(rig):
    prompt = torch.randint(2, VOCABULARY, [200], generator=torch.Generator().manual_seed(0)).tolist()
    found = []
    for _ in range(2):
        pieces = (await collect(rig.engine, Request(prompt, [Draw(0, 1, [], 8)], temperature=0.7)))[0]
        found.append(logprobs_of(pieces))
        assert found[-1] == pytest.approx(
            reference_logprobs(rig.mirror.folder, prompt, tokens_of(pieces), 0.7), abs=1e-4
        )
        assert await rig.step() == "in place"
    assert found[0] != pytest.approx(found[1], abs=1e-2)


async def test_running_requests_go_on_and_each_token_names_the_weights_that_made_it(rig, tiny_model, tmp_path):
    def keep():
        folder = tmp_path / f"version-{rig.writer.newest.id}"
        shutil.copytree(rig.mirror.folder, folder)

    keep()
    pieces = {index: [] for index in range(3)}

    async def read():
        async for frame in rig.engine.generate(Request(PROMPT, [Draw(index, index, [], 500) for index in pieces])):
            for piece in frame:
                pieces[piece.index].append(piece)

    reading = asyncio.create_task(read())
    for id in range(2):
        await until(lambda id=id: all(own and own[-1].version == id for own in pieces.values()))
        await rig.step()
        keep()
    await reading
    for own in pieces.values():
        tokens, versions = tokens_of(own), [piece.version for piece in own for _ in piece.tokens]
        assert (len(tokens), versions, set(versions)) == (500, sorted(versions), {0, 1, 2})
        by_version = [reference_logprobs(tmp_path / f"version-{id}", PROMPT, tokens) for id in range(3)]
        assert logprobs_of(own) == pytest.approx([by_version[id][at] for at, id in enumerate(versions)], abs=1e-3)


async def test_a_busy_engine_generates_while_it_waits_its_turn(sglang_server, tiny_model, tmp_path):
    asked, granted = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def turn():
        asked.set()
        await granted.wait()
        yield

    async with attached(sglang_server, tiny_model, tmp_path, turn=turn) as rig:
        stream = rig.engine.generate(Request(PROMPT, [Draw(0, 1, [], 500)]))
        await anext(stream)
        await rig.publish()
        await asked.wait()
        assert {piece.version for _ in range(20) for piece in await anext(stream)} == {0}
        granted.set()
        assert [piece.version async for frame in stream for piece in frame][-1] == 1


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
async def test_the_mapping_is_learnt_for_other_architectures(kind, tmp_path):
    model = make_model(tmp_path / "model", kind)
    with server(model, tmp_path) as launched:
        async with attached(launched, model, tmp_path) as rig:
            await assert_in_place_equals_a_reload(rig)


async def test_the_mapping_is_learnt_for_two_tensor_parallel_ranks(tiny_model, tmp_path):
    no_gpu = {"SGLANG_CPU_OMP_THREADS_BIND": "0|0", "SGLANG_NCCL_SO_PATH": str(tmp_path / "no-nccl")}
    with server(tiny_model, tmp_path, "--tp-size 2 --disable-custom-all-reduce", environment=no_gpu) as launched:
        async with attached(launched, tiny_model, tmp_path) as rig:
            first, second = await assert_in_place_equals_a_reload(rig, ranks=2)
    assert first != second


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    model, environment = make_model(folder / "model", "mixtral"), without_pinned_memory(folder / "plugins")
    with server(model, folder, "--enable-return-routed-experts", environment=environment) as launched:
        yield launched, model


async def test_the_mapping_is_learnt_for_a_mixture_of_experts(mixture, tmp_path):
    async with attached(*mixture, tmp_path) as rig:
        await assert_in_place_equals_a_reload(rig)


async def test_routed_experts_are_recorded_for_every_position_across_an_update(mixture, tmp_path):
    draft = Draft(0, 1, 300, len(PROMPT))
    async with attached(*mixture, tmp_path) as rig:
        async for frame in rig.engine.generate(Request(PROMPT, [draft.draw()])):
            assert not any(map(draft.take, frame))
            if len(draft.tokens) > 5 and rig.writer.newest.id == 0:
                await rig.publish(0.1)
    tokens, (first, _) = torch.tensor([PROMPT + draft.tokens[:-1]]), draft.versions

    def routes(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return torch.stack(model(tokens, output_router_logits=True).router_logits, 1).topk(2).indices.sort().values

    found = torch.tensor(draft.sample().experts).long().view(-1, 2, 2).sort().values
    boundary = len(PROMPT) + first.length - 1
    assert torch.equal(found, torch.cat([routes(mixture[1])[:boundary], routes(rig.mirror.folder)[boundary:]]))
