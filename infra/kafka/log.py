"""A log in a Kafka topic of one partition. Any number of processes may append, so its users must fence themselves."""

import threading
import time
from collections.abc import Iterator

from rollbook.infra.kafka.clients import Fetcher, Message, Record, Sender
from rollbook.schemas.config.operations import KafkaConfig
from rollbook.schemas.errors import DamagedError, UnavailableError

_FETCH_WAIT_MS = 5  # reads stop at a known end, and a fetch left waiting there would hold up the next request
_POLL_SECONDS = 1.0


class KafkaLog:
    """Implements `Log`. An append whose outcome is unknown is sent again, so a record may be stored twice."""

    def __init__(self, config: KafkaConfig, topic: str, patience: float) -> None:
        self.name, self._topic, self._patience = f"the topic {topic}", topic, patience
        self._sender = Sender(config, patience)
        self._fetcher = Fetcher(config, topic, 0, wait_ms=_FETCH_WAIT_MS)
        self._reading = threading.Lock()
        self._known_end = 0  # a new leader may take a moment to show all that the old one acknowledged
        if not self._fetcher.partitions():
            self.close()
            raise DamagedError(f"{self.name} is missing from Kafka at {', '.join(config.brokers)}")
        self._fetcher.patience = patience

    def append(self, record: bytes) -> int:
        [offset] = self._sender.send([Message(self._topic, record)])
        self._known_end = max(self._known_end, offset + 1)
        return offset

    def read(self, offset: int) -> Iterator[tuple[int, bytes]]:
        end = self.end()
        while offset < end:
            for record in self._page(offset):
                if record.offset != offset:
                    raise DamagedError(f"{self.name} lacks record {offset}")
                yield offset, record.value
                offset += 1

    def end(self) -> int:
        with self._reading:
            return max(self._fetcher.end(0), self._known_end)

    def close(self) -> None:
        self._sender.close()
        with self._reading:
            self._fetcher.close()

    def _page(self, offset: int) -> list[Record]:
        deadline = time.monotonic() + max(self._patience, 10 * _POLL_SECONDS)
        while time.monotonic() < deadline:
            with self._reading:
                records = self._fetcher.fetch({0: offset}, _POLL_SECONDS)
            if records is None:
                raise DamagedError(f"{self.name} lacks record {offset}")
            if records:
                return records
        raise UnavailableError(f"Kafka did not deliver record {offset} of {self.name}")
