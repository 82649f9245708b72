"""Runs code that nobody has read, within limits and out of reach of the host."""

from rollbook.infra.sandbox.interface import MB, Gateway, Limit, Limits, Outcome, Sandbox, SandboxError
from rollbook.infra.sandbox.local import check_sandbox, open_sandbox

__all__ = ["MB", "Gateway", "Limit", "Limits", "Outcome", "Sandbox", "SandboxError", "check_sandbox", "open_sandbox"]
