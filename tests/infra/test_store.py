import pytest

from rollbook.infra.store import names
from rollbook.schemas.errors import DamagedError, InputError


@pytest.mark.parametrize("size", [0, 10, 1 << 20])
def test_a_file_comes_back_even_after_it_is_deleted(store, size):
    assert store.put("a/b", [b"x" * size, memoryview(b"")]) == size
    data = store.get("a/b")
    assert names(store, "a") == ["a/b"]
    store.delete("a/b")
    assert (bytes(data), names(store, "a")) == (b"x" * size, [])
    with pytest.raises(DamagedError, match="a/b is missing"):
        store.get("a/b")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(store):
    def parts():
        yield b"half"
        raise OSError("disk full")

    store.put("a/b", [b"old"])
    with pytest.raises(OSError, match="disk full"):
        store.put("a/b", parts())
    assert bytes(store.get("a/b")) == b"old"
    assert [path.name for path in (store.root / "a").iterdir()] == ["b"]


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a/../../outside"])
def test_names_cannot_leave_the_folder(store, name):
    with pytest.raises(InputError, match="outside"):
        store.get(name)


def test_a_private_file_is_for_its_owner_alone(store):
    store.put("token", [b"secret"], private=True)
    assert (store.root / "token").stat().st_mode & 0o077 == 0
