"""A store under an S3 prefix. The endpoint, region and keys are found where any AWS client finds them."""

import io
import mmap
import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import boto3
from botocore import exceptions
from botocore.config import Config

from rollbook.infra.patience import patiently
from rollbook.infra.store import File, MissingError, Parts, Store, checked_name
from rollbook.schemas.errors import InputError, UnavailableError, describe

T = TypeVar("T")
SINGLE_BYTES = 32 << 20  # a larger file travels in parts, side by side, and is kept on disk when it is read
OUTAGE_SECONDS = 120.0
_CLIENT = Config(connect_timeout=5, read_timeout=30, retries={"total_max_attempts": 2}, max_pool_connections=32)
_NO_ANSWER = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    boto3.exceptions.RetriesExceededError,
)


class S3Store:
    """Implements `Store`. Who may read a file, private or not, is up to the bucket."""

    def __init__(self, url: str, scratch: Path) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix, self._scratch, self.location = f"{prefix}/", scratch, url
        self._patience = 0.0  # only a server that has answered once is worth waiting for
        try:
            self._client: Any = boto3.Session().client("s3", config=_CLIENT)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise InputError(f"{url} cannot be opened: {describe(error)}") from None

    def put(self, name: str, parts: Parts, *, private: bool = False, exclusive: bool = False) -> int:
        views = [memoryview(part).cast("B") for part in parts if len(part)]
        size, place = sum(map(len, views)), self._place(name)
        if size <= SINGLE_BYTES or exclusive:
            condition = {"IfNoneMatch": "*"} if exclusive else {}
            self._call(name, lambda: self._client.put_object(**place, Body=b"".join(views), **condition))
        else:
            self._call(name, lambda: self._client.upload_fileobj(io.BufferedReader(_Joined(views)), **place))
        return size

    def get(self, name: str) -> memoryview:
        return self._call(name, lambda: self._download(self._place(name)))

    def files(self, folder: str) -> list[File]:
        prefix = self._place(folder)["Key"].removesuffix("/") + "/"

        def listing() -> list[File]:
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            return [
                File(item["Key"].removeprefix(self._prefix), item["Size"], item["LastModified"].timestamp())
                for page in pages
                for item in page.get("Contents", ())
                if not item["Key"].endswith("/")
            ]

        return sorted(self._call(folder, listing))

    def delete(self, name: str) -> None:
        self._call(name, lambda: self._client.delete_object(**self._place(name)))

    def adopt(self, source: Store, name: str) -> None:
        if isinstance(source, S3Store):
            self._call(name, lambda: self._client.copy(source._place(name), **self._place(name)))
        else:
            self.put(name, [source.get(name)])

    def sweep(self, folder: str, older_than: float = 0) -> None:
        def abort_uploads() -> None:
            pages = self._client.get_paginator("list_multipart_uploads")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._place(f"{folder}/")["Key"]):
                for upload in page.get("Uploads", ()):
                    begun = upload["Initiated"].timestamp() if "Initiated" in upload else time.time()
                    if not older_than or time.time() - begun > older_than:
                        place = {"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                        self._client.abort_multipart_upload(**place)

        self._call(folder, abort_uploads)

    def _download(self, place: dict[str, str]) -> memoryview:
        response = self._client.get_object(**place)
        if response["ContentLength"] <= SINGLE_BYTES:
            return memoryview(response["Body"].read())
        response["Body"].close()
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            self._client.download_fileobj(**place, Fileobj=file)
            file.flush()
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _place(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + checked_name(name, self.location)}

    def _call(self, name: str, request: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                result = request()
            except exceptions.ClientError as error:
                raise self._meaning(name, error.response) from None
            except _NO_ANSWER as error:
                raise UnavailableError(f"{self.location} did not answer: {describe(error)}") from None
            except exceptions.BotoCoreError as error:
                raise InputError(f"{self.location} cannot be used: {describe(error)}") from None
            self._patience = OUTAGE_SECONDS
            return result

        return patiently(attempt, self._patience)

    def _meaning(self, name: str, response: Any) -> Exception:
        code, status = response["Error"].get("Code"), response["ResponseMetadata"]["HTTPStatusCode"]
        if code in ("NoSuchKey", "404"):
            return MissingError(f"{name} is missing from {self.location}")
        if status == 412:
            return FileExistsError(f"{self.location}/{name} exists")
        passing = status >= 500 or status in (408, 409, 429) or code in ("RequestTimeout", "NoSuchUpload")
        kind = UnavailableError if passing else InputError
        return kind(f"{self.location} refused {name}: {code}: {response['Error'].get('Message')}")


class _Joined(io.RawIOBase):
    """Buffers read as one file, without a copy of the whole."""

    def __init__(self, views: list[memoryview]) -> None:
        self._views, self._starts, self._at = views, list(accumulate(map(len, views), initial=0)), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._starts[-1])[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        index = bisect_right(self._starts, self._at) - 1
        if index == len(self._views):
            return 0
        piece = self._views[index][self._at - self._starts[index] :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)
