import pytest
import zstandard

from rollbook.infra.locks import lock
from rollbook.pipeline.weights import folder_delta, folders
from rollbook.pipeline.weights.container import FolderChanges
from rollbook.schemas.errors import DamagedError, FencedError, InputError, RollbookError
from tests.pipeline.weights.cases import bits, file, forge, listing, save, versions

OLD, NEW = versions({"a": 5000, "b": 300, "c": 40_000})
HALVES = {"model-1.safetensors": ["a"], "model-2.safetensors": ["b", "c"]}
CONFIG = {"config.json": '{"step": 1}', "tokenizer.json": "words" * 1000}


def make(root):
    return folder_delta.make(root / "old", root / "new", root / "delta", lambda *_: None)


def apply(root, out="out"):
    return folder_delta.apply(root / "old", root / "delta", root / out, lambda *_: None)


@pytest.fixture
def made(tmp_path):
    save(tmp_path / "old", OLD, HALVES, **CONFIG)
    save(tmp_path / "new", NEW, HALVES, **CONFIG)
    make(tmp_path)
    return tmp_path


@pytest.mark.parametrize("before", [None, HALVES])
@pytest.mark.parametrize("after", [None, HALVES, {"model-1.safetensors": ["a", "c"], "other.safetensors": ["b"]}])
def test_the_result_is_the_new_folder_byte_for_byte(tmp_path, before, after):
    save(tmp_path / "old", OLD, before, {"format": "pt", "step": "1"}, **CONFIG, **{"gone.txt": "old"})
    new = save(tmp_path / "new", NEW, after, {"format": "pt"}, **CONFIG | {"config.json": "{}", "added.txt": ""})
    assert make(tmp_path).result == apply(tmp_path).result
    assert listing(tmp_path / "out") == listing(new)
    assert {path.name for path in tmp_path.iterdir()} == {"old", "new", "delta", "out"}


def test_files_that_did_not_change_are_not_sent(made):
    assert (made / "delta").stat().st_size < len(file(OLD, NEW)) + 20


def test_weights_in_other_formats_are_left_out_and_named(made):
    for side in ("old", "new"):
        (made / side / "pytorch_model.bin").write_text(side)
    assert make(made).left_out == apply(made).left_out == ["pytorch_model.bin"]
    assert not (made / "out" / "pytorch_model.bin").exists()


@pytest.mark.parametrize("new", [NEW, {"a": NEW["a"], "added": NEW["b"]}])
def test_a_delta_from_a_run_applies_to_a_folder(made, new):
    (made / "delta").write_bytes(file(OLD, new))
    apply(made)
    assert bits(folders.read(made / "out")) == bits(new)
    assert (made / "out" / "config.json").exists()


def test_a_delta_that_is_kept_in_the_model_folder_is_not_taken_for_a_shard(tmp_path):
    old = save(tmp_path / "old", OLD)
    (old / "step.safetensors").write_bytes(file(OLD, NEW))
    assert bits(folders.read(old)) == bits(OLD)


@pytest.mark.parametrize(("out", "cause"), [("old", "applies to"), ("new", "exists"), ("delta", "exists")])
def test_nothing_that_exists_is_written_over(made, out, cause):
    before = listing(made)
    with pytest.raises(InputError, match=cause):
        apply(made, out)
    with pytest.raises(InputError, match="is not a delta"):
        folder_delta.make(made / "old", made / "new", made / "new" / "model-1.safetensors", lambda *_: None)
    assert listing(made) == before


@pytest.mark.parametrize(
    "fields",
    [
        {"result": "0" * 32},
        {"folder": FolderChanges(files={"../escaped": zstandard.compress(b"x")})},
        {"folder": FolderChanges(files={"model-1.safetensors": zstandard.compress(b"x")})},
        {"folder": FolderChanges(files={"config.json": b"not zstd"})},
        {"folder": FolderChanges(shards={"../escaped": ["a", "b", "c"]})},
        {"folder": FolderChanges(shards={"model.safetensors": ["a", "b"]})},
        {"folder": FolderChanges(shards={"config.json": ["a", "b", "c"]})},
    ],
)
def test_a_bad_delta_leaves_nothing_behind(made, fields):
    (made / "delta").write_bytes(forge(file(OLD, NEW), **fields))
    before = listing(made)
    with pytest.raises(RollbookError):
        apply(made)
    assert listing(made) == before


def test_what_a_killed_apply_left_is_replaced_but_a_live_one_is_not(made):
    left = made / ".out.rollbook-staged" / "folder"
    left.mkdir(parents=True)
    (left / "half.safetensors").write_text("half")
    with lock(left.parent / "lock", "held"), pytest.raises(FencedError):
        apply(made)
    (made / "out").mkdir()
    apply(made)
    assert listing(made / "out") == listing(made / "new")
    assert not left.parent.exists()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model-2.safetensors", None, "is missing"),
        ("model-2.safetensors", "short", "cut short"),
        (folders.INDEX, "[]", "not an index"),
        (folders.INDEX, '{"weight_map": {"z": "model-1.safetensors"}}', "names tensor z"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(made, name, content, cause):
    (made / "old" / name).unlink()
    if content:
        (made / "old" / name).write_text(content)
    with pytest.raises(DamagedError, match=cause):
        folders.read(made / "old")


def test_only_an_index_can_choose_between_two_copies_of_a_tensor(made):
    (made / "old" / "stale.safetensors").write_bytes((made / "new" / "model-1.safetensors").read_bytes())
    assert bits(folders.read(made / "old")) == bits(OLD)
    (made / "old" / folders.INDEX).unlink()
    with pytest.raises(InputError, match="tensor a is in both"):
        folders.read(made / "old")
