import pytest
from aiohttp import web

from rollbook.schemas.errors import UnavailableError
from tests.support.rewards import Service, details, pool_of, scores


@pytest.fixture
async def service():
    async with Service().up() as served:
        yield served


async def test_a_service_gets_slime_s_request_and_the_token(service, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_REWARD_TOKEN", "opensesame")
    async with pool_of(name=service.url) as scorer:
        assert await scores(scorer, "é\n", label="007") == [2]
    assert service.bodies == [{"prompt": "abc", "response": "é\n", "label": "007"}]
    assert service.headers[0]["Authorization"] == "Bearer opensesame"


async def test_an_answer_may_be_an_object_with_extras(service):
    service.fault = lambda body: web.json_response({"reward": 0.5, "why": "close"})
    async with pool_of(name="remote", url=service.url) as scorer:
        assert await details(scorer, "x") == [{"rewards": {"remote": 0.5}, "extras": {"remote": {"why": "close"}}}]


async def test_passing_failures_are_retried(service):
    statuses = [500, 429, 503]
    service.fault = lambda body: web.Response(status=statuses.pop()) if statuses else None
    async with pool_of(name=service.url, retries=0) as scorer:
        assert await scores(scorer, "abc") == [3]
    assert len(service.bodies) == 4


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"status": 500, "text": "cannot parse"}, "answered 500: cannot parse (tried 2 times)"),
        ({"status": 422}, "answered 422"),
        ({"status": 401}, "is ROLLBOOK_REWARD_TOKEN right?"),
        ({"status": 307, "headers": {"Location": "/elsewhere"}}, "answered 307"),
        ({"text": "NaN"}, "not a reward in JSON"),
        ({"text": '"1"'}, "not a finite number"),
        ({"text": "1" * (2 << 20)}, "more than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_sample_that_a_working_service_cannot_score_is_that_sample_s_error(service, reply, message):
    service.fault = lambda body: web.Response(**reply) if body["response"] == "poison" else None
    async with pool_of(name=service.url, retries=1) as scorer:
        error, reward = await scores(scorer, "poison", "ok")
    assert (message in error, reward) == (True, 2)


async def test_a_service_that_fails_on_everything_is_an_outage_and_no_sample_s_error(service):
    async with pool_of(name=service.url, retries=0, outage_seconds=0.2) as scorer:
        assert await scores(scorer, "ok") == [2]
        service.fault = lambda body: web.Response(status=500)
        with pytest.raises(UnavailableError, match=r"has not worked for 0\.2 s.*answered 500"):
            await scores(scorer, "a", "b")
