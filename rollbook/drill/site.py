"""The drill's own run, under a name that nothing else has. Only that run and its topics are ever deleted."""

import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollbook.drill.roles import VOCABULARY
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import names
from rollbook.pipeline import topics
from rollbook.pipeline.folder import RunFolder
from rollbook.schemas.config import parse_config
from rollbook.schemas.errors import InputError
from rollbook.schemas.manifest import FORMAT, Manifest, ModelFacts

SECTIONS = ("kafka.", "network.")  # of the config keys that a drill takes
_SETTINGS = {
    "model": "none",
    "rollout.samples": 4,
    "rollout.max_new_tokens": 64,
    "rollout.concurrency": 4,
    "rollout.save_seconds": 0.1,
    "train.steps": 10**9,
    "train.max_staleness": 2,
    "train.checkpoint_every": 5,
    "weights.anchor_every": 10,
    "weights.keep": 50,
    "queue.max_attempts": 1000,
    "queue.lease_seconds": 5,
}


def plan(place: str, settings: Mapping[str, Any]) -> tuple[RunFolder, Manifest]:
    """It writes nothing."""
    if others := [key for key in settings if not key.startswith(SECTIONS)]:
        raise InputError(f"a drill takes only kafka and network config keys, not {others[0]}")
    id = secrets.token_hex(8)
    folder = RunFolder(f"{place.rstrip('/')}/rollbook-drill-{id}")
    if not folder.remote and not Path(place).expanduser().is_dir():
        raise InputError(f"there is no folder {place}")
    config = parse_config({**_SETTINGS, **settings})
    prefix = topics.prefix_for(folder, config.kafka)
    if prefix and config.kafka.prefix:  # which may be that of a real run
        prefix += f".drill-{id}"
    return folder, Manifest(FORMAT, id, config, ModelFacts("", "", VOCABULARY, None, []), None, False, prefix)


def create(folder: RunFolder, manifest: Manifest) -> None:
    if manifest.topics:
        topics.begin_journal(folder, manifest)
    else:
        SqliteLog.create(folder.journal)
    folder.write_manifest(manifest)


def remove(folder: RunFolder, manifest: Manifest) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.path)
    if folder.remote:
        for name in names(folder.store, ""):
            folder.store.delete(name)
    if manifest.topics:
        from rollbook.infra.kafka.topics import delete_all

        delete_all(manifest.config.kafka, f"{manifest.topics}.")
