"""A daemon's log: a JSON object on each line or, for a person at a terminal, plain text. Neither holds a secret."""

import logging
import os
import socket
import sys
from datetime import UTC, datetime

import msgspec

from rollbook.schemas.errors import printable, redacted


class _Formatter(logging.Formatter):
    def __init__(self, role: str, run: str, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._constant = {"run": run, "role": role, "host": socket.gethostname(), "pid": os.getpid()}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        texts = {"message": record.getMessage()}
        if record.exc_info:
            texts["traceback"] = self.formatException(record.exc_info)
        texts = {key: redacted(text).encode(errors="backslashreplace").decode() for key, text in texts.items()}
        if self._as_json:
            entry = {"time": time, "level": record.levelname.lower(), **texts, "logger": record.name, **self._constant}
            return msgspec.json.encode(entry).decode()
        return printable(f"{time} {record.levelname} " + "\n".join(texts.values()))


def configure(role: str, run: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(role, run, as_json=not sys.stderr.isatty()))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("rollbook").setLevel(logging.INFO)
    logging.getLogger("kafka").setLevel(logging.CRITICAL)  # it logs each reconnection; what matters is raised


def last_words(lines: list[str]) -> str:
    """Why a daemon ended: its own last critical message if that ends the log, or else the last line."""
    for line in reversed(lines[-10:]):
        if line.startswith('{"time":') and '"level":"critical"' in line[:80]:
            return str(msgspec.json.decode(line)["message"])
        if line.startswith('{"time":') and '"logger":"rollbook' in line:
            break
    return lines[-1] if lines else "it said nothing"
