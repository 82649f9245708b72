"""One HTML page about some runs, which needs nothing else to be read. All text in it is data, put in by its script."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from rollbook.infra.store import FileStore

_HERE = Path(__file__).parent


def write(runs: Sequence[dict[str, Any]], out: Path) -> None:
    script = "\n".join((_HERE / name).read_text(encoding="utf-8") for name in ("charts.js", "browser.js", "page.js"))
    parts = {
        "SCRIPT_HASH": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "STYLE": (_HERE / "page.css").read_text(encoding="utf-8"),
        "SCRIPT": script,
        "DATA": msgspec.json.encode(runs).decode().replace("<", "\\u003c"),  # so that nothing in it can end its element
    }
    page = (_HERE / "page.html").read_text(encoding="utf-8").format_map(parts)
    FileStore(out.absolute().parent).put(out.name, [page.encode()])
