"""Copies accepted groups and dead tasks from the journal to a run's Kafka topics, at least once and in order."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import msgspec
import pyarrow as pa

from rollbook.infra.kafka.clients import Message, Sender
from rollbook.infra.log import MAX_RECORD_BYTES, Log
from rollbook.infra.portions import portions
from rollbook.infra.store import MissingError
from rollbook.infra.tasks import abandonable, race
from rollbook.pipeline import journal, packs
from rollbook.pipeline.folder import RunFolder
from rollbook.schemas import events as e
from rollbook.schemas.manifest import Manifest
from rollbook.schemas.records import Position, task_id

ARROW, JSON = b"application/vnd.apache.arrow.stream", b"application/json"
_PLACE = "relay/position.json"
_POLL_SECONDS = 0.25
_SAVE_SECONDS = 2.0
_ROUND_TOKENS = 1 << 20  # nothing else bounds what the client buffers


async def relay(folder: RunFolder, manifest: Manifest, stop: asyncio.Event) -> None:
    """Returns once `stop` is set and all that the journal then holds has been sent."""
    with _courier(folder, manifest) as courier:
        while not stop.is_set():
            await abandonable(courier.catch_up, _SAVE_SECONDS)
            await race(stop.wait(), asyncio.sleep(_POLL_SECONDS))
        await abandonable(courier.catch_up, 0)


def send_rest(folder: RunFolder) -> None:
    """For a run that has ended, and whose producer may not have had the time."""
    with _courier(folder, folder.manifest()) as courier:
        courier.catch_up(0)


@contextmanager
def _courier(folder: RunFolder, manifest: Manifest) -> Iterator["_Courier"]:
    config = manifest.config
    with folder.log() as log, closing(Sender(config.kafka, config.queue.reconnect_seconds)) as sender:
        yield _Courier(folder, manifest, log, sender)


class _Courier:
    def __init__(self, folder: RunFolder, manifest: Manifest, log: Log, sender: Sender) -> None:
        self._folder, self._manifest, self._log, self._sender = folder, manifest, log, sender
        self._position, self._saved_at = journal.START, 0.0
        with suppress(MissingError):
            self._position = msgspec.json.decode(folder.store.get(_PLACE), type=Position)
        self._saved = self._position

    def catch_up(self, save_seconds: float) -> None:
        for entry in journal.read(self._log, self._position):
            if self._manifest.config.kafka.samples:
                accepted = [event for event in entry.events if isinstance(event, e.Accepted)]
                for part in portions(accepted, lambda event: event.result.group.tokens, _ROUND_TOKENS):
                    self._sender.send(list(self._samples(accepted[part])))
            if letters := [letter for event in entry.events for letter in self._letters(event)]:
                self._sender.send(letters)
            self._position = entry.after
            self._save(_SAVE_SECONDS)
        self._save(save_seconds)

    def _save(self, seconds: float) -> None:
        if self._position != self._saved and time.monotonic() - self._saved_at >= seconds:
            self._folder.store.put(_PLACE, [msgspec.json.encode(self._position)])
            self._saved, self._saved_at = self._position, time.monotonic()

    def _samples(self, accepted: Sequence[e.Accepted]) -> Iterator[Message]:
        rows = packs.gather(self._folder.store, [event.result.group for event in accepted])
        for index, event in enumerate(accepted):
            ref, sink = event.result.group, pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, rows.schema) as writer:
                writer.write_batch(rows.slice(index, 1))
            kind, value = ARROW, sink.getvalue().to_pybytes()
            if len(value) > MAX_RECORD_BYTES:
                place = {"run": self._folder.location, "pack": ref.pack, "row": ref.row, "hash": ref.hash}
                kind, value = JSON, msgspec.json.encode({"task_id": ref.task, "sequence": event.sequence, **place})
            headers = [("sequence", b"%d" % event.sequence), ("content-type", kind)]
            headers += [("filtered", event.result.filtered.encode())] if event.result.filtered else []
            yield Message(f"{self._manifest.topics}.samples", value, ref.task.encode(), headers)

    def _letters(self, event: e.Event) -> Iterator[Message]:
        def letter(task: str, reason: str, record: str = "null") -> Message:
            value = msgspec.json.encode({"task_id": task, "reason": reason, "record": msgspec.Raw(record)})
            return Message(f"{self._manifest.topics}.dead", value, task.encode(), [("content-type", JSON)])

        if isinstance(event, e.Died):
            yield letter(event.claim.task, event.reason)
        elif isinstance(event, e.Submitted):
            for position, prompt in enumerate(event.prompts, event.start):
                if prompt.refused:
                    yield letter(task_id(event.source, position), prompt.refused, prompt.content)
