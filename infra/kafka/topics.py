"""Makes topics that keep what they acknowledge, and refuses existing ones that might not."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any

from kafka import KafkaAdminClient, errors
from kafka.admin import ConfigResource

from rollbook.infra.kafka.clients import options, translated
from rollbook.infra.log import MAX_RECORD_BYTES
from rollbook.infra.patience import patiently
from rollbook.schemas.config.operations import KafkaConfig
from rollbook.schemas.errors import InputError

_MESSAGE_BYTES = MAX_RECORD_BYTES + 40_000
_SETTLE_SECONDS = 5.0  # a new topic is not known to every broker at once
_SAFE = {"cleanup.policy": "delete", "unclean.leader.election.enable": "false"}
_FOR_EVER = {"retention.ms": "-1", "retention.bytes": "-1"}
# An acknowledgement otherwise means only that the replicas have the record in memory.
_LOG = _SAFE | _FOR_EVER | {"flush.messages": "1"}


def ensure(config: KafkaConfig, name: str, *, log: bool = False, for_ever: bool = False, create: bool = True) -> None:
    """A `log` has one partition and never forgets. Another topic is made to keep records `for_ever` if asked."""
    wanted = (_LOG if log else _SAFE) | {"min.insync.replicas": str(min(2, config.replicas))}
    with translated(config), closing(KafkaAdminClient(**options(config))) as admin:
        if name not in admin.list_topics():
            if not create:
                return
            _create(admin, name, config.replicas, wanted | (_FOR_EVER if for_ever else {}))
        partitions, settings = patiently(lambda: _describe(admin, name, config), _SETTLE_SECONDS)
    if faults := list(_faults(partitions, settings, wanted, config.replicas, log=log)):
        raise InputError(f"the topic {name} could lose records: {'; '.join(faults)}. Alter it, or set kafka.prefix")


def delete_all(config: KafkaConfig, prefix: str) -> None:
    with translated(config), closing(KafkaAdminClient(**options(config))) as admin:
        if names := [name for name in admin.list_topics() if name.startswith(prefix)]:
            admin.delete_topics(names)


def _create(admin: Any, name: str, replicas: int, settings: Mapping[str, str]) -> None:
    topic = {"num_partitions": 1, "replication_factor": replicas, "configs": settings}
    try:
        with suppress(errors.TopicAlreadyExistsError):
            admin.create_topics({name: topic}, wait_for_metadata=True)
    except errors.InvalidReplicationFactorError:
        raise InputError(
            f"config key kafka.replicas is {replicas}, and the cluster has fewer brokers; "
            "with 1, the loss of a broker's disk loses the run"
        ) from None


def _describe(admin: Any, name: str, config: KafkaConfig) -> tuple[list[Any], dict[str, str]]:
    with translated(config):
        admin.wait_for_topics([name])
        found = admin.describe_configs([ConfigResource("topic", name)], config_filter="all")["topic"].get(name)
        if not found:
            raise errors.UnknownTopicOrPartitionError(name)
        return admin.describe_topics([name])[0]["partitions"], {key: it["value"] for key, it in found.items()}


def _faults(
    partitions: list[Any], settings: Mapping[str, str], wanted: Mapping[str, str], replicas: int, *, log: bool
) -> Iterator[str]:
    if log and len(partitions) != 1:
        yield f"it has {len(partitions)} partitions, not 1"
    if (fewest := min(len(partition["replica_nodes"]) for partition in partitions)) < replicas:
        yield f"it has {fewest} replicas, and kafka.replicas is {replicas}"
    least = {"min.insync.replicas": int(wanted["min.insync.replicas"]), "max.message.bytes": _MESSAGE_BYTES}
    for key, value in least.items():
        if int(settings.get(key, value)) < value:
            yield f"its {key} is {settings[key]}, not {value} or more"
    for key in sorted(wanted.keys() - least.keys()):
        if settings.get(key) != wanted[key]:
            yield f"its {key} is {settings.get(key)}, not {wanted[key]}"
