import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.producers import files, rows
from rollbook.producers.files import PromptFile, fingerprint
from rollbook.producers.formats import table
from rollbook.producers.rows import parse_line
from rollbook.schemas.errors import InputError

ROWS = [
    {"question": 'Say "hi", then; stop', "answer": "007"},
    {"question": "two\nlines é\u2028", "answer": "NA"},
    {"question": "3 at 1.5?", "answer": "4.50"},
    {"question": "true?", "answer": "null"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table_of(delimiter=",", header="question{}answer\n"):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(map(dict.values, ROWS))
    return header.format(delimiter) + text.getvalue()


def parquet_of(values, **options):
    pq.write_table(pa.Table.from_pylist(values), data := io.BytesIO(), **options)
    return data.getvalue()


def outcomes(path, data, **options):
    """Each row's place, with its value or the cause of its refusal."""
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    found = []
    for row in PromptFile(path, **options).in_order():
        try:
            found.append((row.place(), row.read()))
        except InputError as error:
            found.append((row.place(), str(error)))
    return found


FORMS = {
    "p.jsonl": LINES,
    "no-suffix": LINES,
    "lines.json": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n \r\n"),
    "mac.jsonl": LINES.replace("\n", "\r"),
    "p.jsonl.gz": gzip.compress(LINES.encode()),
    "frames.jsonl.zst": zstandard.compress(LINES.encode()[:50]) + zstandard.compress(LINES.encode()[50:]),
    "p.json": json.dumps(ROWS),
    "list.jsonl": json.dumps(ROWS, indent=1),
    "wrapped.json.gz": gzip.compress(json.dumps({"version": 1, "data": ROWS}, indent=1).encode("utf-8-sig")),
    "p[1].parquet": parquet_of(ROWS, row_group_size=3),
    "p.csv": table_of(),
    "p.csv.gz": gzip.compress(table_of().encode()),
    "p.tsv": table_of("\t"),
    "excel.CSV": "\ufeff"
    + table_of(";", "sep=;\nQuestion\n;\n question {}answer;;\n\n").replace("\n", "\r\n")
    + ";\r\n",
    "titled.csv": table_of(",", "Exported,1 May,by me\nquestion{}answer\n"),
}


@pytest.mark.parametrize("block", [7, 1 << 18])
@pytest.mark.parametrize("name", FORMS)
def test_every_format_and_way_of_saving_gives_the_same_rows_as_typed(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(rows, "BLOCK_BYTES", block)
    assert [value for _, value in outcomes(tmp_path / name, FORMS[name])] == ROWS


def test_a_title_that_is_left_out_is_noticed(tmp_path):
    assert [place for place, _ in outcomes(tmp_path / "t.csv", FORMS["titled.csv"])] == [
        f"t.csv:{n}" for n in (3, 4, 6, 7)
    ]
    assert PromptFile(tmp_path / "t.csv").notices == ["t.csv: line 2 is the header, and what is above it is left out"]


def test_a_chosen_prompt_key_finds_the_header(tmp_path):
    found = outcomes(tmp_path / "p.csv", "My set,v2\ntext, kind\nhi, question\n", prompt_key="text")
    assert found == [("p.csv:3", {"text": "hi", "kind": "question"})]


def test_a_cell_may_hold_messages_or_metadata_as_json(tmp_path):
    data = 'prompt,metadata\n"[{""role"":""user""}]","{""a"":1}"\n[1],\n"[{\'role\': \'user\'}]",\n'
    first, second, third = (value for _, value in outcomes(tmp_path / "p.csv", data))
    assert (first, second) == (
        {"prompt": [{"role": "user"}], "metadata": {"a": 1}},
        {"prompt": "[1]", "metadata": None},
    )
    assert "not valid JSON" in third


@settings(max_examples=150)
@given(
    st.lists(
        st.sampled_from(['{"a":1}', '{"a":"é"}', '{"b":2}', "", " ", "oops", '{"a":1} {"a":2}', '"' + "x" * 40 + '"'])
    ),
    st.sampled_from(["", "\n"]),
    st.integers(1, 80),
    st.sampled_from(["lines", "offsets", "gzip"]),
)
def test_wherever_jsonl_is_cut_into_blocks_each_line_is_read_once_at_its_number(tmp_path, lines, end, block, way):
    expected = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            expected.append((f"p:{number}", None if line == "oops" or "} {" in line else json.loads(line)))
    data = ("\n".join(lines) + end).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BLOCK_BYTES", block)
        found = outcomes(tmp_path / "p", gzip.compress(data) if way == "gzip" else data, by_offset=way == "offsets")
    assert [(place, None if "whole JSON" in str(value) else value) for place, value in found] == expected


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a,b\n", '"a\n,""",é\n', 'a,""\n', "\n", ",", '"', "x", " "])), st.integers(1, 60))
def test_the_quick_reader_of_csv_agrees_with_the_strict_one_wherever_blocks_are_cut(tmp_path, pieces, block):
    data = "prompt,label\n" + "".join(pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_in_place", lambda *_: False)
        expected = outcomes(tmp_path / "p.csv", data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BLOCK_BYTES", block)
        assert outcomes(tmp_path / "p.csv", data) == expected


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("p", b'{"prompt": "caf\xe9"}', "not UTF-8"),
        ("p", b'{"prompt": "cut', "not a whole JSON value"),
        ("p", b"[" * 50_000, "nested more than 64 deep"),
        ("p", b'"' + b"x" * 700_000 + b'"', "larger than"),
        ("p.gz", b'"' + b"x" * 700_000 + b'"', "larger than"),
        ("p.csv", b"caf\xe9,1", "not UTF-8"),
        ("p.csv", b"one, two,3", "it has 3 cells and the header names 2"),
        ("p.csv", b"one", "it has 1 cells"),
        ("p.csv", b'"Hi" he said,1', "a quote is out of place"),
        ("p.csv", b"prompt,label", "repeats the header"),
        ("p.csv", b"x" * 700_000 + b",1", "larger than"),
    ],
    ids=range(11),
)
def test_a_bad_line_costs_only_itself_and_names_its_place_and_cause(tmp_path, monkeypatch, name, line, cause):
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 100_000)
    monkeypatch.setattr(rows, "BLOCK_BYTES", 10_000)
    good = b'{"prompt": "a", "label": "1"}'
    data = b"\n".join([b"prompt,label", b"a,1", line, b"a,1"] if name == "p.csv" else [b"", good, line, good])
    before, (place, refusal), after = outcomes(tmp_path / name, gzip.compress(data) if name == "p.gz" else data)
    assert [before, after] == [(f"{name}:{number}", json.loads(good)) for number in (2, 4)]
    assert place == f"{name}:3"
    assert cause in refusal


def test_a_quote_that_is_never_closed_names_the_lines_that_it_swallows(tmp_path):
    [(place, cause)] = outcomes(tmp_path / "p.csv", 'prompt,label\n"open,1\nb,2\nc,3\n')
    assert (place, cause[:28]) == ("p.csv:2", "lines 2 to 4 cannot be read:")


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress], ids=["gzip", "zstd"])
def test_a_compressed_file_that_is_cut_short_ends_with_a_bad_row(tmp_path, compress):
    data = compress("".join(f'"row {number * 7919 % 100_003} {"x" * 200}"\n' for number in range(12_000)).encode())
    *whole, (_, cause) = outcomes(tmp_path / "p", data[:-20])
    assert len(whole) > 1000
    assert cause.startswith("the rest of the file cannot be read: it is damaged or cut short")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p", b"PAR1 and then rubbish", "cannot be read as Parquet"),
        ("p.csv", "prompt\nhi".encode("utf-16"), "UTF-16"),
        ("p.jsonl", '"hi"'.encode("utf-16-le"), "not UTF-8"),
        ("p.xlsx", b"PK\x03\x04", "save its rows as CSV"),
        ("p.csv", b"prompt,Label,label\n", "2 columns named 'label'"),
        ("p.json", b'[\n{"prompt": "a"},\n]', "line 3"),
        ("p.json", b'{"train": [], "test": []}', "could be its list of rows"),
        ("p.jsonl", b'{\n"a": [\n"b"\n]\n}\n{\n}', "line 6"),
        ("p.gz", b"\x1f\x8b\x08", "damaged or cut short"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        next(PromptFile(tmp_path / name).in_order()).read()


def test_parquet_s_null_padding_is_removed(tmp_path):
    values = [{"tools": [{"a": 1}, {"b": "x"}], "label": 1.5}, {"tools": [], "label": float("nan")}]
    assert outcomes(tmp_path / "p", parquet_of(values)) == [("p:1", values[0]), ("p:2", {"tools": [], "label": None})]


def test_parquet_s_json_type_is_parsed_and_a_float32_keeps_its_digits(tmp_path):
    tools = pa.ListArray.from_arrays([0, 1], pa.array(['{"default": null}'], pa.json_()))
    pq.write_table(pa.table({"tools": tools, "label": pa.array([1.1], pa.float32())}), data := io.BytesIO())
    assert outcomes(tmp_path / "p", data.getvalue()) == [("p:1", {"tools": [{"default": None}], "label": 1.1})]


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    found = outcomes(tmp_path / "p.csv", "question,answer\nWhat, then, is the, question,1\nb,2\n")
    assert found[1] == ("p.csv:3", {"question": "b", "answer": "2"})
    assert outcomes(tmp_path / "p.tsv", "prompt\nhi, there\n") == [("p.tsv:2", {"prompt": "hi, there"})]


def test_the_fingerprint_covers_every_byte_of_small_files_and_samples_large_ones(tmp_path, monkeypatch):
    def after_change(offset):
        (tmp_path / "p").write_bytes(b"a" * offset + b"b" + b"a" * (999_999 - offset))
        return fingerprint([tmp_path / "p"])

    assert len({after_change(offset) for offset in (0, 100_000, 200_000, 999_999)}) == 4
    monkeypatch.setattr(files, "HASHED_BYTES", 200_000)
    assert after_change(100_000) == after_change(200_000) != after_change(0) != after_change(999_999)


@pytest.mark.parametrize(
    "odd",
    [
        *(
            b'{"prompt": "x", "n": %s}' % n
            for n in (b"1.0", b"1e2", b"NaN", b'"7"', b"true", b"null", b"9" * 20, b"01")
        ),
        *(b'{"prompt": "%s", "n": 1}' % text for text in (b"\xff", b"\\ud800", b"\\udc00", b"\t", b"\\u0000", b"\\x")),
        b'{"prompt": 5, "n": 1}',
        b'{"prompt": "x"}',
        b'{"prompt": "x", "prompt": "y", "n": 1}',
        b'{"prompt": "x", "n": 1, "more": 2}',
        b"null",
    ],
)
def test_a_line_among_regular_ones_means_what_it_means_alone(tmp_path, odd):
    def outcome(read):
        try:
            return repr(read())
        except InputError as error:
            return str(error)

    (path := tmp_path / "p.jsonl").write_bytes(b'{"prompt": "a", "n": 1}\n' * 3 + odd + b"\n")
    found = [outcome(row.read) for row in PromptFile(path).in_order()]
    assert found == ["{'prompt': 'a', 'n': 1}"] * 3 + [outcome(lambda: parse_line(odd))]
