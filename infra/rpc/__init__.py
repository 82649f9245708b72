"""An interface of async methods, served and called over HTTP.

`POST /METHOD` takes the arguments as a MessagePack map and answers with the result. A method that yields answers
with length-prefixed frames, then an empty one, then its own status and error text, since the HTTP status has gone by
the time it fails. Types come from the interface's annotations.
"""

from rollbook.infra.rpc.client import Endpoint, RefusedError, connect
from rollbook.infra.rpc.server import Listener, Page, serve

__all__ = ["Endpoint", "Listener", "Page", "RefusedError", "connect", "serve"]
