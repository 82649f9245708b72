"""A run's place, a folder or an S3 prefix: its manifest, its journal and its files."""

import re
import shutil
import socket
import tempfile
from contextlib import closing, suppress
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path, PurePosixPath
from typing import IO

import msgspec
import xxhash
from msgspec import Struct

from rollbook.infra import extras, locks
from rollbook.infra.hosts import cache_folder
from rollbook.infra.log import Log
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import FileStore, MissingError, Store, is_empty, names
from rollbook.schemas.config import Config
from rollbook.schemas.errors import DamagedError, InputError, check_format
from rollbook.schemas.manifest import FORMAT, Manifest

Location = str | PathLike[str]
MANIFEST, MODEL, LIVE = "run.json", "model", "live"


class _Versioned(Struct):
    format: int


class RunFolder:
    def __init__(self, location: Location) -> None:
        location = fspath(location)
        self.remote = bool(re.match(r"\w{2,}:/", location))
        self.location = _checked_url(location) if self.remote else str(Path(location).expanduser().resolve())
        self.name = PurePosixPath(self.location).name
        self._key = f"{self.name}-{xxhash.xxh32_hexdigest(self.location.encode(errors='surrogateescape'))}"
        # For a run on S3, this holds only what is this host's own: logs, locks and copies.
        self.path = cache_folder() / "runs" / self._key if self.remote else Path(self.location)
        self.store = self._open_store()
        self.journal = self.path / "journal.sqlite"
        self.logs = self.path / "logs"
        self.live = self.path / LIVE  # locks, the token and the coordinator's address

    def exists(self) -> bool:
        try:
            self.store.get(MANIFEST)
        except MissingError:
            return False
        return True

    def is_vacant(self) -> bool:
        """Whether a run may be made here. An attempt that was cut short has left its lock, and is no obstacle."""
        if self.remote:
            return self.live.is_dir() or not self.store.files("")
        return self.live.is_dir() or is_empty(self.path)

    def manifest(self) -> Manifest:
        try:
            data = self.store.get(MANIFEST)
            check_format(self.location, msgspec.json.decode(data, type=_Versioned).format, FORMAT)
            return msgspec.json.decode(data, type=Manifest)
        except MissingError:
            raise InputError(f"{self.location} is not a run: it has no {MANIFEST}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamagedError(f"{self.location}/{MANIFEST} cannot be read: {error}") from None

    def write_manifest(self, manifest: Manifest) -> None:
        self.store.put(MANIFEST, [msgspec.json.format(msgspec.json.encode(manifest)), b"\n"])

    @cached_property
    def model(self) -> Path:
        """A folder on this host with the model's config and tokenizer. The weights are versions."""
        if not self.remote:
            return self.path / MODEL
        folder = self.path / f"{MODEL}-{self.manifest().id}"
        if not folder.is_dir():
            self.path.mkdir(parents=True, exist_ok=True)
            staged = Path(tempfile.mkdtemp(dir=self.path))
            for name in names(self.store, MODEL):
                FileStore(staged).adopt(self.store, name)
            with suppress(OSError):  # another role on this host was quicker
                (staged / MODEL).rename(folder)
            shutil.rmtree(staged)
        return folder

    def mirrors(self, config: Config) -> Path:
        """Where this run's SGLang engines keep their copies of the weights."""
        return Path(config.sglang.mirrors, self._key) if config.sglang.mirrors else self.path / "mirrors"

    def claim(self, role: str) -> IO[bytes]:
        """Be this host's only `role` until the returned file is closed. Between hosts, the journal fences."""
        self.live.mkdir(parents=True, exist_ok=True)
        return locks.lock(self._lock(role), f"another {role} process is running on {self.location}")

    def is_claimed(self, role: str) -> bool:
        try:
            with self._lock(role).open("rb") as file:
                return locks.is_held(file)
        except (FileNotFoundError, PermissionError):
            return False

    def log(self, *, write: bool = False, manifest: Manifest | None = None) -> closing[Log]:
        manifest = manifest or self.manifest()
        if not manifest.topics:
            return closing(SqliteLog(self.journal, write=write))
        extras.require("kafka", "a run on Kafka")
        from rollbook.infra.kafka.log import KafkaLog

        config = manifest.config
        return closing(KafkaLog(config.kafka, f"{manifest.topics}.journal", config.queue.reconnect_seconds))

    def _lock(self, role: str) -> Path:
        return self.live / f"{role}@{socket.gethostname()}.lock"

    def _open_store(self) -> Store:
        if not self.remote:
            return FileStore(self.path)
        extras.require("s3", "a run on S3")
        from rollbook.infra.s3_store import S3Store

        return S3Store(self.location, self.path)


def _checked_url(location: str) -> str:
    match = re.fullmatch(r"s3://?([\w.-]+(?:/[^/]+)+)/?", location)  # `Path` drops the second slash
    if not match:
        raise InputError("a run is a folder, or is like s3://BUCKET/PREFIX, with no keys in it")
    return f"s3://{match[1]}"
