"""Turns a run's config into its way of making episodes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.consumers.agents.commands import Command
from rollbook.consumers.agents.custom import Custom
from rollbook.consumers.agents.driving import Driver
from rollbook.consumers.agents.episode import Setting
from rollbook.consumers.agents.episodes import Episodes
from rollbook.consumers.agents.gateway import Gateway
from rollbook.consumers.agents.parsing import Grammar
from rollbook.consumers.agents.python_tool import python_tool
from rollbook.consumers.agents.templating import Template
from rollbook.consumers.agents.tools import ToolLoop
from rollbook.consumers.rollout.work import Assignment, Work
from rollbook.infra.sandbox import check_sandbox, open_sandbox
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import Manifest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PYTHON = "python"


@asynccontextmanager
async def episodes(
    manifest: Manifest, tokenizer: "PreTrainedTokenizerBase", hidden: Sequence[str | Path] = ()
) -> AsyncIterator[Callable[[Assignment], Work]]:
    """Raises `InputError` for all that can be known to be wrong. No sandbox can see `hidden`."""
    config, setting = manifest.config.agent, setting_of(manifest, tokenizer)
    sandbox = partial(open_sandbox, manifest.config.sandbox, hidden=hidden)
    if config.function or config.command or _PYTHON in config.tools:
        await check_sandbox(manifest.config.sandbox)
    async with AsyncExitStack() as stack:
        driver: Driver
        if config.rollout:
            driver = Custom(config.rollout, config.folder)
        elif config.function or config.command:
            setting.template.check()
            gateway = await stack.enter_async_context(Gateway())
            driver = command = Command(config, gateway, partial(sandbox, gateway=(gateway.port, gateway.socket)))
            await command.check()
        else:
            driver = loop = ToolLoop(config, {_PYTHON: python_tool(sandbox)})
            setting.template.check()
            if loop.has_tools and setting.no_tools:
                raise InputError(setting.no_tools)
        yield partial(Episodes, config, setting, driver, asyncio.Semaphore(config.concurrency))


def setting_of(manifest: Manifest, tokenizer: "PreTrainedTokenizerBase") -> Setting:
    config, model = manifest.config.agent, manifest.model
    template, grammar = Template(tokenizer, model), Grammar(tokenizer, model.stop_tokens)
    no_tools = None
    if not tokenizer.chat_template or not template.prints_tools():
        no_tools = "the model's chat template does not print tools; give one that does with prompts.chat_template"
    elif not grammar.has_calls:
        no_tools = "the form of the model's tool calls is not known; describe it with prompts.response_template"
    max_tokens = min(config.max_tokens or 2**31, model.context or 2**31)
    return Setting(template, grammar, config.max_turns, max_tokens, no_tools)
