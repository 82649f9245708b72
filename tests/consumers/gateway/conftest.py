import anthropic
import openai
import pytest

from rollbook.consumers.agents.gateway import Gateway
from tests.support.scripted_chat import ScriptedChat


@pytest.fixture
async def gateway():
    async with Gateway() as gateway:
        yield gateway


@pytest.fixture
def chat():
    return ScriptedChat()


@pytest.fixture
async def key(gateway, chat):
    with gateway.admit(chat) as key:
        yield key


# Both clients check every answer against their own types, and keep their default of retrying.
@pytest.fixture
async def gpt(gateway, key):
    async with openai.AsyncOpenAI(
        base_url=f"{gateway.url}/v1", api_key=key, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture
async def claude(gateway, key):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key, _strict_response_validation=True) as client:
        yield client
