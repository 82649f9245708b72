import json
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbook.producers import files
from rollbook.producers.files import Place, PromptFile
from rollbook.schemas.errors import InputError
from tests.support.runs import write_jsonl

ROWS = [{"prompt": f"row {number}"} for number in range(200)]


@pytest.fixture(params=["jsonl", "parquet"])
def file(request, tmp_path, monkeypatch):
    """Many blocks and several windows."""
    monkeypatch.setattr(files, "BLOCK_BYTES", 100)
    monkeypatch.setattr(files, "WINDOW_BYTES", 1000)
    if request.param == "jsonl":
        return PromptFile(write_jsonl(tmp_path / "p", ROWS))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "p", row_group_size=7)
    return PromptFile(tmp_path / "p")


def numbers(rows):
    return [int(row.read()["prompt"][4:]) for row, _ in rows]


def test_without_a_seed_rows_come_in_order_with_their_origins(file):
    rows = [(row.origin, row.read()) for row, _ in file.rows(Place(), seed=None, epochs=1)]
    assert rows == [(f"p:{number}", row) for number, row in enumerate(ROWS, 1)]


def test_each_epoch_has_every_row_in_an_order_that_the_seed_decides(file):
    order = numbers(file.rows(Place(), seed=1, epochs=2))
    assert sorted(order[:200]) == sorted(order[200:]) == list(range(200))
    assert order[:200] != order[200:]
    assert max(order[:30]) > 100
    assert numbers(file.rows(Place(), seed=1, epochs=2)) == order != numbers(file.rows(Place(), seed=2, epochs=2))


def test_reading_goes_on_from_any_place(file):
    rows = list(islice(file.rows(Place(), seed=1, epochs=None), 450))
    for index in [*range(0, 400, 13), 199, 200]:
        assert numbers(islice(file.rows(rows[index][1], seed=1, epochs=None), 5)) == numbers(
            rows[index + 1 : index + 6]
        )


def test_the_first_row_needs_only_one_window(file, monkeypatch):
    made, row = [], files.Row
    monkeypatch.setattr(files, "Row", lambda *given: made.append(1) or row(*given))
    next(file.rows(Place(), seed=1, epochs=1))
    assert len(made) < 100


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_as_an_editor_saves_it_reads_like_a_clean_one(tmp_path, ending):
    rows = [{"prompt": "é\u2028\x85"}, {"prompt": "b"}]
    lines = [json.dumps(rows[0], ensure_ascii=False), "", "  ", " " + json.dumps(rows[1])]
    (tmp_path / "p").write_bytes(ending.join(lines).encode("utf-8-sig"))
    assert [(row.origin, row.read()) for row in PromptFile(tmp_path / "p").in_order()] == [
        ("p:1", rows[0]),
        ("p:4", rows[1]),
    ]


def test_parquet_s_null_padding_is_removed(tmp_path):
    rows = [{"tools": [{"a": 1}, {"b": "x"}]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "p")
    assert [row.read() for row in PromptFile(tmp_path / "p").in_order()] == rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PAR1 and then rubbish", "cannot be read as Parquet"),
        (b"x" * 3_000_000, "p:1 is longer than 1 MiB"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "cut', "not a whole JSON value"),
        (b"[" * 100_000, "not a whole JSON value"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_names_the_cause(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 1 << 20)
    (tmp_path / "p").write_bytes(data)
    with pytest.raises(InputError, match=message):
        next(PromptFile(tmp_path / "p").in_order()).read()
