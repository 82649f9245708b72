import subprocess
import sys

import numpy as np
import pytest

from rollbook.pipeline.weights import folders
from rollbook.pipeline.weights.hashing import digest
from rollbook.pipeline.weights.mirror import Mirror
from rollbook.schemas.errors import DamagedError, FencedError, InputError
from tests.pipeline.weights.cases import bits, file, forge, listing, save, tensor, versions

OLD, NEW, LATER = versions({"a": 5000, "b": 3000, "c": 20_000}, 3)


@pytest.fixture
def folder(tmp_path):
    with Mirror(tmp_path / "mirror") as mirror:
        mirror.reset(OLD)
    return mirror.folder


@pytest.mark.parametrize(("new", "in_place"), [(NEW, True), ({**NEW, "added": OLD["b"]}, False)])
def test_after_a_kill_at_any_step_it_reopens_as_the_old_version_or_the_new(folder, pytestconfig, new, in_place):
    delta, copies = folder.with_name("delta"), folder.with_name("copies")
    delta.write_bytes(file(OLD, new))
    command = [sys.executable, "-m", "tests.pipeline.weights.killed_mirror", folder, delta, copies]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    ends = {digest(OLD): bits(OLD), digest(new): bits(new)}
    torn, reopened = 0, set()
    for copy in copies.iterdir():
        torn += bits(folders.read(copy)) not in ends.values()
        with Mirror(copy) as mirror:
            assert bits(folders.read(copy)) == ends[mirror.hash]
            assert set(listing(copy)) == {"model.safetensors", ".lock"}
            reopened.add(mirror.hash)
    assert reopened == set(ends)
    assert bool(torn) == in_place


def test_it_follows_sparse_deltas_in_the_same_file(tmp_path):
    counters = [tensor("I32", np.arange(500, dtype=np.int32) * step) for step in (7, 0, 0)]
    first, second, third = ({**weights, "n": n} for weights, n in zip((OLD, NEW, LATER), counters, strict=True))
    with Mirror(tmp_path) as mirror:
        assert mirror.hash is None
        assert mirror.reset(first) == digest(first)
        inode = (tmp_path / "model.safetensors").stat().st_ino
        for before, after in (first, second), (second, third):
            assert mirror.apply(file(before, after), "delta")
            assert mirror.hash == digest(after)
            assert bits(folders.read(tmp_path)) == bits(after)
            assert (tmp_path / "model.safetensors").stat().st_ino == inode


def test_a_bad_delta_changes_nothing(folder):
    before = listing(folder)
    with Mirror(folder) as mirror:
        with pytest.raises(InputError):
            mirror.apply(file(NEW, LATER), "delta")
        with pytest.raises(DamagedError):
            mirror.apply(forge(file(OLD, NEW), result=digest(LATER)), "delta")
        assert (mirror.hash, listing(folder)) == (digest(OLD), before)


@pytest.mark.parametrize("name", ["model.safetensors", ".redo"])
def test_a_damaged_mirror_says_that_it_holds_nothing_until_it_is_reset(folder, name):
    (folder / name).write_text("damaged")
    with Mirror(folder) as mirror:
        with pytest.raises(InputError, match="reset it"):
            mirror.apply(file(OLD, NEW), "delta")
        mirror.reset(OLD)
        mirror.apply(file(OLD, NEW), "delta")
        assert mirror.hash == digest(NEW)


def test_it_takes_a_models_config_but_not_its_index(folder, tmp_path):
    model = save(tmp_path / "model", OLD, {"shard.safetensors": OLD}, **{"config.json": "{}"})
    with Mirror(folder) as mirror:
        mirror.furnish(model)
    assert set(listing(folder)) == {"model.safetensors", "config.json", ".lock"}
    with pytest.raises(InputError, match="another model's files"):
        Mirror(model)


def test_a_linked_file_is_never_patched(folder, tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "model.safetensors").symlink_to(folder / "model.safetensors")
    with Mirror(tmp_path / "linked") as mirror:
        assert not mirror.apply(file(OLD, NEW), "delta")
        assert mirror.hash == digest(NEW)
    assert bits(folders.read(folder)) == bits(OLD)


def test_a_second_holder_is_refused(folder):
    with Mirror(folder), pytest.raises(FencedError):
        Mirror(folder)
