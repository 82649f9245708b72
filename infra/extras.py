"""Libraries that a plain install leaves out."""

from importlib.util import find_spec

from rollbook.schemas.errors import InputError

_MODULES = {"s3": "boto3"}


def require(extra: str, cause: str) -> None:
    if not find_spec(_MODULES.get(extra, extra)):
        raise InputError(f"{cause} needs Rollbook's {extra} extra: in its source folder, run pip install '.[{extra}]'")
