"""An interface of async methods, served and called over HTTP.

`POST /METHOD` takes the arguments as a MessagePack map and answers with the result. A method that yields answers
with length-prefixed frames, then an empty one, then its own status and error text, since the HTTP status has gone by
the time it fails. Types come from the interface's annotations.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from rollbook.infra.rpc.wire import Endpoint, Listener, Page, RefusedError

__all__ = ["Endpoint", "Listener", "Page", "RefusedError", "connect", "serve"]
_SIDES = {"connect": "client", "serve": "server"}

if TYPE_CHECKING:
    from rollbook.infra.rpc.client import connect
    from rollbook.infra.rpc.server import serve
else:

    def __getattr__(name):
        """aiohttp takes longer to import than a stopped run takes to open, so each side is loaded when it is used."""
        if name not in _SIDES:
            raise AttributeError(f"module {__name__} has no attribute {name}")
        return getattr(import_module(f"{__name__}.{_SIDES[name]}"), name)
