"""The built-in sample hook and group filter. Each returns a reason to drop what it is given, or None."""

import math


def truncated(finish_reason: str | None) -> str | None:
    return "it reached the token limit" if finish_reason == "length" else None


def equal_rewards(rewards: list[float]) -> str | None:
    """Such a group has no advantage to learn from. Another takes its place, which is dynamic sampling."""
    equal = math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12)
    return f"every reward is {rewards[0]:g}" if equal else None
