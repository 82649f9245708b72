import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollbook.infra.s3_store import SINGLE_BYTES, S3Store
from rollbook.infra.store import FileStore, MissingError, names
from rollbook.schemas.errors import InputError, UnavailableError
from tests.support.services import BUCKET


@pytest.fixture(params=["files", pytest.param("s3", marks=pytest.mark.s3)])
def make(request, tmp_path):
    if request.param == "files":
        return lambda: FileStore(tmp_path / secrets.token_hex(4))
    request.getfixturevalue("s3")
    return lambda: S3Store(f"s3://{BUCKET}/{secrets.token_hex(4)}/odd +&name", tmp_path)


@pytest.fixture
def store(make):
    return make()


@pytest.mark.parametrize("size", [0, 10, 1 << 20, SINGLE_BYTES + 5])
def test_a_file_comes_back_even_after_it_is_deleted(store, size):
    data = secrets.token_bytes(size)
    assert store.put("a/b", [data[:3], memoryview(b""), memoryview(data)[3:]]) == size
    found = store.get("a/b")
    assert [file[:2] for file in store.files("a")] == [("a/b", size)]
    store.delete("a/b")
    store.delete("a/b")
    assert (found == data, names(store, "a")) == (True, [])
    with pytest.raises(MissingError, match="a/b is missing"):
        store.get("a/b")


def test_a_listing_is_sorted_and_keeps_to_its_folder(store):
    for name in ("a/z", "a/b/c", "ab/c", "a/a"):
        store.put(name, [b""])
    assert (names(store, "a"), names(store, "none")) == (["a/a", "a/b/c", "a/z"], [])
    assert len(store.files("")) == 4


def test_a_failed_write_leaves_the_old_file_and_nothing_else(store):
    def parts():
        yield b"half"
        raise OSError("disk full")

    store.put("a/b", [b"old"])
    with pytest.raises(OSError, match="disk full"):
        store.put("a/b", parts())
    store.sweep("a")
    assert (bytes(store.get("a/b")), names(store, "a")) == (b"old", ["a/b"])


def test_one_of_several_exclusive_writers_wins(store):
    with ThreadPoolExecutor(4) as threads:
        tries = [threads.submit(store.put, "a/b", [b"%d" % n], exclusive=True) for n in range(4)]
    [winner] = [n for n, attempt in enumerate(tries) if not isinstance(attempt.exception(), FileExistsError)]
    assert bytes(store.get("a/b")) == b"%d" % winner


@pytest.mark.parametrize("source_kind", ["the same", "files"])
def test_an_adopted_file_outlives_its_source(store, make, source_kind, tmp_path):
    source = make() if source_kind == "the same" else FileStore(tmp_path / "source")
    source.put("a/b", [b"shared"])
    store.adopt(source, "a/b")
    source.put("a/b", [b"changed"])
    source.delete("a/b")
    assert bytes(store.get("a/b")) == b"shared"
    with pytest.raises(MissingError):
        store.adopt(source, "a/c")


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a/../../outside"])
def test_names_cannot_leave_the_folder(store, name):
    with pytest.raises(InputError, match="outside"):
        store.get(name)


def test_a_private_file_is_for_its_owner_alone(tmp_path):
    FileStore(tmp_path).put("token", [b"secret"], private=True)
    assert (tmp_path / "token").stat().st_mode & 0o077 == 0


@pytest.mark.s3
def test_a_wrong_bucket_key_or_endpoint_is_not_taken_for_a_missing_file(s3, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="NoSuchBucket"):
        S3Store("s3://no-such-bucket/run", tmp_path).get("a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="SignatureDoesNotMatch"):
        S3Store(f"s3://{BUCKET}/run", tmp_path).get("a")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with pytest.raises(UnavailableError, match="did not answer"):
        S3Store(f"s3://{BUCKET}/run", tmp_path).get("a")
