"""Runs with no model behind them, for benchmarks of the queue and the archive."""

import secrets
from pathlib import Path

from rollbook.pipeline import topics
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.founding import found
from rollbook.schemas.config import parse_config
from rollbook.schemas.manifest import FORMAT, NO_FACTS, Manifest
from rollbook.schemas.records import Metrics, Stored, Version


def make(path: Path, settings: dict) -> RunFolder:
    folder, config = RunFolder(path), parse_config({"model": "none", "train.steps": 10**9, **settings})
    prefix = topics.prefix_for(folder, config.kafka)
    found(folder, Manifest(FORMAT, secrets.token_hex(8), config, NO_FACTS, None, False, prefix), lambda store: [])
    return folder


def version(step: int, metrics: Metrics | None = None) -> Version:
    """One that has no bytes, and an entry in the journal as long as a real one's."""
    stem = f"versions/{step:06d}-{(hash := secrets.token_hex(16))}"
    anchor = Stored(f"{stem}.anchor.safetensors", 1 << 28) if step % 50 == 0 else None
    return Version(
        step, step, hash, 1 << 28, anchor, Stored(f"{stem}.delta.safetensors", 1 << 20) if step else None, metrics
    )
