"""Clients of one Kafka cluster, used so that no failure passes in silence.

kafka-python's `flush` hides failed sends, one refused record spoils an idempotent producer, and its transactions can
report a commit that never happened. So every send is waited for, a client that has failed is replaced, and nothing
here is transactional.
"""

import os
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from kafka import KafkaConsumer, KafkaProducer, TopicPartition, errors

from rollbook.infra.patience import patiently
from rollbook.schemas.config.operations import KafkaConfig
from rollbook.schemas.errors import InputError, RollbookError, UnavailableError, describe

T = TypeVar("T")
PASSWORD, KEY_PASSWORD = "ROLLBOOK_KAFKA_PASSWORD", "ROLLBOOK_KAFKA_KEY_PASSWORD"
ANSWER_MS = 10_000
_REFUSALS = (errors.AuthorizationError, errors.SaslAuthenticationFailedError, errors.MessageSizeTooLargeError)


class Message(NamedTuple):
    topic: str
    value: bytes
    key: bytes | None = None
    headers: Sequence[tuple[str, bytes]] = ()


class Record(NamedTuple):
    partition: int
    offset: int
    value: bytes


def options(config: KafkaConfig) -> dict[str, Any]:
    """What every client is made with."""
    found: dict[str, Any] = {
        "bootstrap_servers": list(config.brokers),
        "client_id": "rollbook",
        "security_protocol": ("SASL_" if config.sasl else "") + ("SSL" if config.tls else "PLAINTEXT"),
        "bootstrap_timeout_ms": ANSWER_MS // 2,
        "request_timeout_ms": ANSWER_MS,
        "reconnect_backoff_max_ms": 1000,
    }
    if config.tls:
        try:
            found["ssl_context"] = context = ssl.create_default_context(cafile=config.ca_file)
            if config.cert_file:
                context.load_cert_chain(config.cert_file, config.key_file, os.environ.get(KEY_PASSWORD, ""))
        except OSError as error:
            raise InputError(f"kafka.ca_file, cert_file or key_file cannot be read: {describe(error)}") from None
    if config.sasl:
        if not os.environ.get(PASSWORD):
            raise InputError(f"config key kafka.sasl needs the password in the environment, as {PASSWORD}")
        found |= {"sasl_mechanism": config.sasl, "sasl_plain_username": config.username}
        found["sasl_plain_password"] = os.environ[PASSWORD]
    return found


@contextmanager
def translated(config: KafkaConfig) -> Iterator[None]:
    try:
        yield
    except (errors.KafkaError, OSError) as error:
        kind = InputError if isinstance(error, _REFUSALS) else UnavailableError
        cause = describe(error).replace(f"{type(error).__name__}: " * 2, f"{type(error).__name__}: ")
        cause = _why_unreachable(config) if "Unable to bootstrap" in cause else cause
        raise kind(f"Kafka at {', '.join(config.brokers)} failed: {cause}") from None


def _why_unreachable(config: KafkaConfig) -> str:
    """The client gives one message for a closed port, a bad certificate and a wrong password."""
    faults = []
    for broker in config.brokers:
        address = urlsplit(f"//{broker}")
        try:
            with socket.create_connection((address.hostname, address.port or 9092), timeout=2) as connection:
                if config.tls:
                    options(config)["ssl_context"].wrap_socket(connection, server_hostname=address.hostname).close()
        except OSError as error:
            faults.append(describe(error))
        else:
            return f"{broker} is up, but authentication failed; check kafka.tls, kafka.sasl and {PASSWORD}"
    return faults[0]


class _Renewed:
    """A client that is made when it is needed, and made anew after a failure. One thread at a time may use it."""

    def __init__(self, config: KafkaConfig, patience: float, make: Callable[[dict[str, Any]], Any]) -> None:
        self._config, self._make, self.patience = config, make, patience
        self._client: Any = None
        self._closed = False

    def close(self) -> None:
        """A call that another thread is making gives up at its next failure."""
        self._closed = True
        self._discard()

    def _discard(self) -> None:
        client, self._client = self._client, None
        if isinstance(client, KafkaProducer):
            client.close(timeout=0)
        elif client:
            client.close(timeout_ms=100)

    def _call(self, request: Callable[[Any], T]) -> T:
        def attempt() -> T:
            if self._closed:
                raise RollbookError("the Kafka client was closed")
            try:
                with translated(self._config):
                    self._client = self._client or self._make(options(self._config))
                    return request(self._client)
            except BaseException:
                self._discard()
                raise

        return patiently(attempt, self.patience)


class Sender(_Renewed):
    def __init__(self, config: KafkaConfig, patience: float) -> None:
        own = {"acks": "all", "enable_idempotence": True, "allow_auto_create_topics": False, "metrics_enabled": False}
        own |= {"delivery_timeout_ms": 2 * ANSWER_MS, "max_block_ms": ANSWER_MS, "batch_size": 1 << 18}
        super().__init__(config, patience, lambda common: KafkaProducer(**common, **own))

    def send(self, messages: Sequence[Message]) -> list[int]:
        """Each message's offset, once all in-sync replicas have it. A message may be stored more than once."""

        def request(producer: Any) -> list[int]:
            sends = [producer.send(it.topic, it.value, it.key, list(it.headers)) for it in messages]
            return [send.get(timeout=3 * ANSWER_MS / 1000).offset for send in sends]

        return self._call(request)


class Fetcher(_Renewed):
    """Reads one topic from the offsets that it is given. It joins no group and commits nothing."""

    def __init__(self, config: KafkaConfig, topic: str, patience: float, *, wait_ms: int) -> None:
        own = {"auto_offset_reset": "none", "enable_auto_commit": False, "isolation_level": "read_committed"}
        own |= {"allow_auto_create_topics": False, "metrics_enabled": False, "metadata_max_age_ms": 5000}
        own |= {"fetch_max_wait_ms": wait_ms, "fetch_max_bytes": 8 << 20, "max_poll_records": 1000}
        super().__init__(config, patience, lambda common: KafkaConsumer(**common, **own))
        self._topic = topic
        self._next: dict[Any, int] = {}  # where the consumer stands; a seek would discard what it has read ahead

    def partitions(self) -> list[int]:
        return sorted(self._call(lambda consumer: consumer.partitions_for_topic(self._topic)) or ())

    def start(self, partition: int) -> int:
        place = TopicPartition(self._topic, partition)
        return self._call(lambda consumer: int(consumer.beginning_offsets([place], ANSWER_MS)[place]))

    def end(self, partition: int) -> int:
        place = TopicPartition(self._topic, partition)
        return self._call(lambda consumer: int(consumer.end_offsets([place], ANSWER_MS)[place]))

    def fetch(self, offsets: Mapping[int, int], seconds: float) -> list[Record] | None:
        """The next records of these partitions, within `seconds`. None if an offset is out of range."""
        places = {TopicPartition(self._topic, partition): offset for partition, offset in offsets.items()}

        def request(consumer: Any) -> list[Record] | None:
            fresh = consumer.assignment() != places.keys()
            if fresh:
                consumer.assign(list(places))
            for place, offset in places.items():
                if fresh or self._next.get(place) != offset:
                    consumer.seek(place, offset)
            self._next = dict(places)
            try:
                found = consumer.poll(int(1000 * seconds))
            except (errors.OffsetOutOfRangeError, errors.LogTruncationError):
                self._next = {}
                return None
            self._next |= {place: records[-1].offset + 1 for place, records in found.items() if records}
            return [Record(it.partition, it.offset, it.value or b"") for records in found.values() for it in records]

        return self._call(request)
