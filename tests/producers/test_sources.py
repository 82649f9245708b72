import gzip
import json
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbook import settings
from rollbook.producers import rows, sources
from rollbook.producers.formats import jsonl
from rollbook.producers.intake import Intake
from rollbook.producers.mixing import mix
from rollbook.producers.sources import Place, fingerprint, open_sources
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import InputError
from tests.support.models import make_tokenizer
from tests.support.runs import manifest, write_jsonl

ROWS = [{"prompt": f"row {number}"} for number in range(200)]
INTAKE = Intake(make_tokenizer(), manifest())


def opened(*paths, weights=()):
    return open_sources(PromptsConfig(tuple(map(str, paths)), weights))


def origins(*paths):
    [source] = opened(*paths)
    return [row.origin for row in source.in_order()]


def numbers(found):
    return [int(row.read()["prompt"][4:]) for row, _ in found]


@pytest.fixture(params=["p.jsonl", "p.gz", "p.parquet", "p.csv", "p.json", "p.jsonl@[:200]"])
def source(request, tmp_path, monkeypatch):
    """Many blocks and several windows."""
    monkeypatch.setattr(rows, "BLOCK_BYTES", 30 if request.param == "p.parquet" else 100)
    monkeypatch.setattr(sources, "WINDOW_BYTES", 1000)
    (tmp_path / "p.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "p.jsonl", ROWS).read_bytes()))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "p.parquet", row_group_size=70)
    (tmp_path / "p.csv").write_text("prompt\n" + "".join(row["prompt"] + "\n" for row in ROWS))
    (tmp_path / "p.json").write_text(json.dumps(ROWS))
    return opened(tmp_path / request.param)[0]


def test_each_epoch_has_every_row_in_an_order_that_the_seed_decides(source):
    assert numbers(source.epoch(Place(), None)) == list(range(200))
    first, again, later, other = (numbers(source.epoch(Place(e), seed)) for e, seed in ((0, 1), (0, 1), (1, 1), (0, 2)))
    assert sorted(first) == sorted(later) == list(range(200))
    assert first == again
    assert later != first != other


def test_reading_goes_on_from_any_place(source):
    found = list(source.epoch(Place(3), 1))
    for index in [*range(0, 200, 23), 199]:
        assert numbers(source.epoch(found[index][1], 1)) == numbers(found[index + 1 :])


def test_a_large_file_s_first_row_needs_one_window_from_all_over_it_and_no_count_of_lines(tmp_path, monkeypatch):
    for module, name, value in (
        (rows, "BLOCK_BYTES", 100),
        (sources, "WINDOW_BYTES", 1000),
        (sources, "COUNTED_BYTES", 0),
    ):
        monkeypatch.setattr(module, name, value)
    path, parsed, parse = write_jsonl(tmp_path / "p", ROWS), [], jsonl._parse
    with monkeypatch.context() as patch:
        patch.setattr(jsonl, "_parse", lambda data, ends: parsed.append(len(data)) or parse(data, ends))
        patch.delattr(jsonl.Lines, "_line_at")
        found = list(islice(opened(path)[0].epoch(Place(), 1), 30))
    assert sum(parsed) < 1300
    assert max(numbers(found)) - min(numbers(found)) > 100
    for (row, _), number in zip(found, numbers(found), strict=True):
        assert path.read_text()[int(row.origin.removeprefix("p@")) :].startswith(json.dumps(ROWS[number]))
        assert row.place() == f"p:{number + 1}"


def test_folders_globs_and_lists_give_their_files_in_order_of_name(tmp_path):
    (folder := tmp_path / "set [1]").joinpath("b").mkdir(parents=True)
    for name in ("a.jsonl", "b/a.jsonl", "c.json", ".hidden.jsonl", "README.md", "dataset_info.json"):
        write_jsonl(folder / name, ROWS[:1])
    assert origins(folder) == ["a.jsonl:1", "b/a.jsonl:1", "c.json:1"]
    assert origins(folder / "**/*.jsonl") == ["a.jsonl:1", "b/a.jsonl:1"]
    assert origins(folder / "*") == origins(folder / "a.jsonl", folder / "c.json") == ["a.jsonl:1", "c.json:1"]


@pytest.mark.parametrize(("start", "stop"), [(1, 4), ("", 2), (3, ""), (-2, ""), (1, -1), (4, 99), (3, 3)])
def test_a_slice_counts_rows_across_files_as_python_does(tmp_path, start, stop):
    write_jsonl(tmp_path / "a.jsonl", ROWS[:3])
    (tmp_path / "b.jsonl").write_text('\n"x"\n\n"y"\n')
    every = ["a.jsonl:1", "a.jsonl:2", "a.jsonl:3", "b.jsonl:2", "b.jsonl:4"]
    assert origins(f"{tmp_path}/*.jsonl@[{start}:{stop}]") == every[start or None : stop or None]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("*.csv", "there is no prompt file"),
        ("absent/p.jsonl", "there is no prompt file"),
        ("empty", "holds no file named"),
        ("train.jsonl@[1]", r"PATH@\[START:END\]"),
        ("", "holds both train.jsonl and test.jsonl"),
    ],
)
def test_a_path_that_gives_nothing_or_a_held_out_set_is_refused(tmp_path, path, message):
    (tmp_path / "empty").mkdir()
    write_jsonl(tmp_path / "train.jsonl", ROWS), write_jsonl(tmp_path / "test.jsonl", ROWS)
    with pytest.raises(InputError, match=message):
        opened(tmp_path / path)


def test_prompts_may_move_but_a_new_file_or_slice_changes_their_fingerprint(tmp_path):
    def of(name):
        return fingerprint(PromptsConfig(str(tmp_path / name)))

    before = of(write_jsonl(tmp_path / "a.jsonl", ROWS).name)
    (tmp_path / "a.jsonl").rename(tmp_path / "b.jsonl")
    assert of("b.jsonl") == of("") == before != of("b.jsonl@[:5]")
    write_jsonl(tmp_path / "c.jsonl", ROWS[:1])
    assert of("") != before


def test_a_list_of_paths_and_weights_may_come_from_a_command_line(tmp_path):
    given = settings.from_assignments(['prompts.path=["a, b.csv", c/*.jsonl@[0:5]]', "prompts.weights=3,0.5"])
    config = manifest(settings.anchored(given, tmp_path)).config.prompts
    assert (config.paths(), config.weights) == ((f"{tmp_path}/a, b.csv", f"{tmp_path}/c/*.jsonl@[0:5]"), (3, 0.5))
    assert settings.anchored({"prompts.path": "[ab].csv@[:1]"}, tmp_path) == {
        "prompts.path": f"{tmp_path}/[ab].csv@[:1]"
    }
    with pytest.raises(InputError, match="2 weights for 1 paths"):
        manifest(given | {"prompts.path": "a"})


@pytest.fixture
def mixed(tmp_path):
    paths = write_jsonl(tmp_path / "a", [*ROWS[:4], 7, 7]), write_jsonl(tmp_path / "b", ROWS[:10])
    return lambda cursor="", epochs=None: mix(opened(*paths, weights=(3, 1)), INTAKE, cursor, 0, epochs)


def test_every_stretch_of_a_mix_has_each_source_s_share_of_usable_prompts(mixed):
    usable = [prompt.origin[0] for prompt, _ in islice(mixed(), 82) if not prompt.refused]
    assert len(usable) == 80
    assert all(usable[start : start + 4].count("a") == 3 for start in range(77))


def test_a_mix_goes_on_from_any_cursor_and_ends_when_every_source_has_had_its_epochs(mixed):
    found = list(mixed(epochs=2))
    counts = Counter(prompt.origin for prompt, _ in found)
    assert [counts[f"b:{number}"] for number in range(1, 11)] == [2] * 10
    assert counts["a:1"] > 10
    for index in [*range(0, len(found), 9), len(found) - 1]:
        assert list(mixed(found[index][1], 2)) == found[index + 1 :]


def test_a_source_with_no_usable_row_is_an_error_and_not_an_endless_search(tmp_path):
    with pytest.raises(InputError, match=r"no row of .* can be used. p:1: it is 7"):
        list(mix(opened(write_jsonl(tmp_path / "p", [7])), INTAKE, "", 0, None))
