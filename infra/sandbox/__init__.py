"""Runs code that nobody has read, within limits and out of reach of the host."""

from rollbook.infra.sandbox.interface import MB, Limit, Limits, Outcome, Sandbox, SandboxError, Tunnel
from rollbook.infra.sandbox.local import check_sandbox, open_sandbox

__all__ = ["MB", "Limit", "Limits", "Outcome", "Sandbox", "SandboxError", "Tunnel", "check_sandbox", "open_sandbox"]
