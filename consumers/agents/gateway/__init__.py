"""OpenAI's and Anthropic's HTTP APIs in front of episodes, so that an unmodified agent can be trained."""

from rollbook.consumers.agents.gateway.server import Gateway

__all__ = ["Gateway"]
