"""A run's Kafka topics, and the tie between a journal there and the files that it names."""

import re

from rollbook.infra import extras
from rollbook.pipeline import journal
from rollbook.pipeline.folder import RunFolder
from rollbook.pipeline.state import State
from rollbook.schemas.config.operations import KafkaConfig
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.events import Created
from rollbook.schemas.manifest import Manifest


def prefix_for(folder: RunFolder, config: KafkaConfig) -> str | None:
    if not config.brokers:
        if folder.remote:
            raise InputError("a run on S3 keeps its journal on Kafka, so it needs config key kafka.brokers")
        return None
    extras.require("kafka", "config key kafka.brokers")
    return config.prefix or "rollbook." + re.sub(r"[^A-Za-z0-9._-]", "-", folder.name)[:190]


def ensure(manifest: Manifest, *, create: bool) -> None:
    """Refuse topics that are unsafe and, if asked, make those that are missing."""
    from rollbook.infra.kafka.topics import ensure

    config, prefix = manifest.config.kafka, manifest.topics
    ensure(config, f"{prefix}.journal", log=True, create=create)
    ensure(config, f"{prefix}.prompts", for_ever=True, create=create)
    ensure(config, f"{prefix}.dead", create=create)
    if config.samples:
        ensure(config, f"{prefix}.samples", create=create)


def begin_journal(folder: RunFolder, manifest: Manifest) -> None:
    ensure(manifest, create=True)

    def check_unused(entry: journal.Entry) -> None:
        if not all(isinstance(event, Created) and event.location == folder.location for event in entry.events):
            raise InputError(f"{log.name} holds another run's journal; choose another name, or set kafka.prefix")

    with folder.log(write=True, manifest=manifest) as log:
        journal.Writer(log, journal.START, check_unused).commit([Created(manifest.id, folder.location)])


def check_tie(folder: RunFolder, manifest: Manifest, state: State) -> None:
    """A copy of a run's files must not write to the original's journal, nor a run to a topic that was made anew."""
    if not manifest.topics:
        return
    created = state.ledger.created
    if not created or created.run != manifest.id:
        raise DamagedError(f"the topic {manifest.topics}.journal does not hold the journal of {folder.location}")
    if created.location != folder.location:
        raise InputError(
            f"{folder.location} shares its journal with {created.location}, and only that may be written to; "
            "`rollbook copy` makes a run that stands alone"
        )
