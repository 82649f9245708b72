"""A run's folder: its manifest, its journal and its files."""

from contextlib import closing
from pathlib import Path
from typing import IO

import msgspec
import xxhash
from msgspec import Struct

from rollbook.infra import locks
from rollbook.infra.sqlite_log import SqliteLog
from rollbook.infra.store import FileStore
from rollbook.schemas.config import Config
from rollbook.schemas.errors import DamagedError, InputError
from rollbook.schemas.manifest import FORMAT, Manifest

_MANIFEST = "run.json"


class _Versioned(Struct):
    format: int


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.store = FileStore(self.path)
        self.journal = self.path / "journal.sqlite"
        self.model = self.path / "model"  # config and tokenizer; the weights are versions
        self.logs = self.path / "logs"
        self.live = self.path / "live"  # locks and addresses, which mean nothing once their processes end

    def exists(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    def manifest(self) -> Manifest:
        if not self.exists():
            raise InputError(f"{self.path} is not a run: it has no {_MANIFEST}")
        data = self.store.get(_MANIFEST)
        try:
            format = msgspec.json.decode(data, type=_Versioned).format
            if format != FORMAT:
                raise InputError(f"{self.path} has format {format}; upgrade Rollbook to read it")
            return msgspec.json.decode(data, type=Manifest)
        except msgspec.DecodeError as error:
            raise DamagedError(f"{self.path / _MANIFEST} cannot be read: {error}") from None

    def write_manifest(self, manifest: Manifest) -> None:
        self.store.put(_MANIFEST, [msgspec.json.format(msgspec.json.encode(manifest)), b"\n"])

    def mirrors(self, config: Config) -> Path:
        """Where this run's SGLang engines keep their copies of the weights."""
        if not config.sglang.mirrors:
            return self.path / "mirrors"
        return Path(config.sglang.mirrors) / f"{self.path.name}-{xxhash.xxh32_hexdigest(bytes(self.path))}"

    def claim(self, role: str) -> IO[bytes]:
        """Be the run's only `role` until the returned file is closed."""
        self.live.mkdir(parents=True, exist_ok=True)
        return locks.lock(self.live / f"{role}.lock", f"another {role} process is running on {self.path}")

    def is_supervised(self) -> bool:
        """Whether `rollbook train` is at work on it."""
        try:
            with (self.live / "train.lock").open("rb") as file:
                return locks.is_held(file)
        except FileNotFoundError:
            return False

    def log(self, *, write: bool = False) -> closing[SqliteLog]:
        return closing(SqliteLog(self.journal, write=write))
