import asyncio
import json
import shutil

import pytest

from rollbook.consumers.engines.engine import Draw, Request
from rollbook.consumers.engines.sglang import health
from rollbook.schemas.errors import InputError, UnavailableError
from tests.support.models import VOCABULARY, make_model
from tests.support.queues import until
from tests.support.runs import collect, tokens_of
from tests.support.sglang import attached, checksums, llama_checksums, process, scheduler

pytestmark = pytest.mark.sglang
PROMPT = [1, 40, 41, 42]


@pytest.fixture
async def rig(sglang_server, tiny_model, tmp_path):
    async with attached(sglang_server, tiny_model, tmp_path, hang_seconds=3) as rig:
        yield rig


async def tokens(rig, count=12, seed=1):
    return tokens_of((await collect(rig.engine, Request(PROMPT, [Draw(0, seed, [], count)])))[0])


async def test_a_token_id_outside_the_vocabulary_never_reaches_the_server(rig):
    for prompt, earlier in [([1, VOCABULARY], []), (PROMPT, [10**6])]:
        with pytest.raises(InputError, match="outside the vocabulary"):
            await collect(rig.engine, Request(prompt, [Draw(0, 1, earlier, 3)]))
    assert len(await tokens(rig)) == 12


async def test_an_abort_with_no_tokens_is_sent_again_with_the_earlier_ones(rig):
    """The server runs 64 at once, so it aborts the others while they are queued, with HTTP 200 and nothing else."""
    request = Request(PROMPT, [Draw(index, index, [7, 8], 40) for index in range(100)])
    expected = await collect(rig.engine, request)
    work = asyncio.create_task(collect(rig.engine, request))

    async def queued():
        return (await rig.direct.get("v1/loads"))["loads"][0]["num_waiting_reqs"]

    await until(queued)
    await rig.direct.command("abort_request", {"abort_all": True})
    for index, pieces in (await work).items():
        assert tokens_of(pieces) == tokens_of(expected[index])
        assert not any(piece.error for piece in pieces)
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["length"]


async def test_no_more_samples_than_the_cap_are_in_flight(sglang_server, tiny_model, tmp_path):
    async with attached(sglang_server, tiny_model, tmp_path, max_samples=3) as rig:
        work, most = (
            asyncio.create_task(collect(rig.engine, Request(PROMPT, [Draw(i, i, [], 60) for i in range(9)]))),
            0,
        )
        while not work.done():
            [load] = (await rig.direct.get("v1/loads"))["loads"]
            most = max(most, load["num_running_reqs"] + load["num_waiting_reqs"])
        assert (most, [len(tokens_of(pieces)) for pieces in work.result().values()]) == (3, [60] * 9)


async def test_a_closed_stream_frees_the_server(rig):
    stream = rig.engine.generate(Request(PROMPT, [Draw(index, index, [], 500) for index in range(32)]))
    await anext(stream)
    await stream.aclose()

    async def idle():
        return not (await rig.direct.get("v1/loads"))["loads"][0]["num_running_reqs"]

    await until(idle, 3)
    assert (await rig.engine.state()).samples == 0


async def test_a_server_that_a_killed_updater_left_paused_and_half_updated_is_taken_over(
    sglang_server, tiny_model, tmp_path
):
    async with attached(sglang_server, tiny_model, tmp_path / "killed") as rig:
        expected = await tokens(rig)
        await rig.step()
        rig.task.cancel()
        await rig.direct.command("pause_generation", {"mode": "in_place"})
        await rig.direct.command("begin_weight_update")
    async with attached(sglang_server, tiny_model, tmp_path / "next", ready=False) as rig:
        assert await tokens(rig) == expected
        assert await rig.step() == "in place"


async def test_a_paused_server_is_told_from_a_dead_one_and_does_not_stay_paused(rig):
    expected = await tokens(rig)
    await rig.direct.command("pause_generation", {"mode": "retract"})
    await until(lambda: rig.reporter.report.error == health.PAUSED)
    with pytest.raises(UnavailableError, match="paused"):
        await tokens(rig)
    await rig.serving()
    assert await tokens(rig) == expected


async def test_a_hung_server_is_out_of_service_until_it_is_current(rig, sglang_server):
    frozen = scheduler(process(sglang_server))
    frozen.suspend()
    try:
        with pytest.raises(UnavailableError, match="made no token for 3 s"):
            await tokens(rig)
        await rig.publish()
    finally:
        frozen.resume()
    await rig.serving()
    [found] = await checksums(rig.direct)
    assert found == llama_checksums(rig.tensors, found)


async def test_tokens_from_weights_that_someone_else_loaded_are_never_passed_on(rig, tmp_path):
    expected, other = await tokens(rig), make_model(tmp_path / "other", seed=1)
    await rig.direct.command("update_weights_from_disk", {"model_path": str(other), "weight_version": "theirs"})
    with pytest.raises(UnavailableError, match="restarted, or given other weights"):
        await tokens(rig)
    await rig.serving()
    assert await tokens(rig) == expected


async def test_a_patch_that_fails_is_made_good_by_a_reload(rig):
    stager = rig.attendant._stager
    advance = stager.advance

    def lose_the_patches(versions):
        advance(versions)
        for path in stager.folder.glob("*.patch"):
            path.unlink()

    stager.advance = lose_the_patches
    await rig.publish()
    await until(lambda: "No such file" in (rig.reporter.report.error or ""))
    await rig.serving()
    [found] = await checksums(rig.direct)
    assert found == llama_checksums(rig.tensors, found)


async def test_a_damaged_delta_puts_the_engine_out_of_service_until_it_is_mended(rig):
    get = rig.store.get
    rig.store.get = lambda name: get(name)[:-1]
    await rig.publish()
    await until(lambda: "cannot be rebuilt" in (rig.engine.fault or ""))
    rig.store.get = get
    await rig.serving()
    [found] = await checksums(rig.direct)
    assert found == llama_checksums(rig.tensors, found)


@pytest.mark.parametrize(("key", "variable"), [("api_key", "SGLANG_API_KEY"), ("admin_key", "SGLANG_ADMIN_KEY")])
async def test_a_wrong_key_is_named(sglang_server, tiny_model, tmp_path, key, variable):
    with pytest.raises(InputError, match=f"set ROLLBOOK_{variable} to"):
        async with attached(sglang_server, tiny_model, tmp_path, address=sglang_server.address._replace(**{key: "no"})):
            pass


async def test_a_server_of_another_model_is_refused(sglang_server, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with pytest.raises(InputError, match="runs another model: its num_hidden_layers is 2, not 1"):
        async with attached(sglang_server, model, tmp_path):
            pass


async def test_a_launched_server_listens_on_loopback_alone_and_shows_no_key(rig, sglang_server):
    family = [parent := process(sglang_server), *parent.children(recursive=True)]
    sockets = [socket for member in family for socket in member.net_connections() if socket.status == "LISTEN"]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    visible = " ".join(parent.cmdline()) + sglang_server.log.read_text()
    assert sglang_server.address.api_key not in visible
    assert sglang_server.address.admin_key not in visible
