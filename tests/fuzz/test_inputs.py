"""Whatever a user or a model writes is understood, or refused with one of our own errors."""

import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from rollbook import settings
from rollbook.consumers.rewards import answers, maths, texts
from rollbook.producers import fields, paths
from rollbook.producers.files import PromptFile
from rollbook.producers.intake import stored
from rollbook.schemas.config import KEYS, parse_config
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import RollbookError
from tests.fuzz.mutations import TEXTS, altered, anything, damaged, fuzz

CONFIG = b"""model = "m"
seed = 3
[prompts]
path = ["a.jsonl@[1:5]", "b/*.csv"]
[rollout]
temperature = 0.7
[reward]
parts = [{name = "math", weight = 0.5, data_source = ["a*"]}, {name = "f.py:g", options = {k = 1}}]
[evaluation]
sets = ["held=test.jsonl"]
k = [1, 2]
[kafka]
brokers = ["localhost:9092"]
"""
VALUES = [*TEXTS, "1", "-1", "1e999", "nan", "true", "[1, 2]", "[a, b]", "a=b", "'a'", '[{name = "x"}]', "[" * 3000]
ROWS = [
    {"question": 'Say "hi",\nthen stop', "answer": "7", "extra": {"tools": "[]", "k": [1, 2]}},
    {"question": "é?", "answer": "8", "extra": {"tools": "[]", "k": []}},
    {"question": "third", "answer": "9", "extra": {"tools": "[]", "k": [3]}},
]
CHAT = {
    "prompt": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
        {"from": "human", "value": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "content": "4"},
    ],
    "reward_model": {"ground_truth": "4"},
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
    "metadata": '{"a": 1}',
    "images": [],
}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
TABLE = 'A title\nquestion,answer\n"Say ""hi"",\nthen stop",7\né?,8\nthird,9\n'.encode()


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), data := io.BytesIO(), store_schema=False)
    return data.getvalue()


FILES = {
    "p.jsonl": LINES,
    "p.jsonl.gz": gzip.compress(LINES, mtime=0),
    "p.jsonl.zst": zstandard.compress(LINES),
    "p.json": json.dumps({"data": ROWS}, indent=1).encode(),
    "p.csv": TABLE,
    "p.tsv": TABLE.replace(b",", b"\t"),
    "p.parquet": parquet(),
}


def as_argument(data):
    """A command line may hold any byte but zero."""
    return data.replace(b"\0", b"").decode(errors="surrogateescape")


def test_any_config_file(tmp_path):
    def parse(data):
        (tmp_path / "config.toml").write_bytes(data)
        parse_config(settings.from_file(tmp_path / "config.toml")).policy()

    fuzz(1000, lambda random: damaged(random, CONFIG), parse)


def test_any_value_of_any_key_from_python(tmp_path):
    def parse(given):
        parse_config(settings.anchored({"model": "m", **given}, tmp_path)).policy()

    fuzz(3000, lambda random: {random.choice(KEYS): anything(random)}, parse)


def test_any_assignment(tmp_path):
    def make(random):
        text = f"{random.choice(KEYS)}={random.choice(VALUES)}".encode()
        return as_argument(damaged(random, text) if random.random() < 0.3 else text)

    def parse(text):
        parse_config(settings.anchored(settings.from_assignments(["model=m", text]), tmp_path)).policy()

    fuzz(3000, make, parse)


@pytest.mark.parametrize("name", FILES)
def test_any_prompt_file(tmp_path, name):
    def parse(data):
        (tmp_path / name).write_bytes(data)
        refusals = []
        for row in PromptFile(tmp_path / name).in_order():
            try:
                stored(fields.extract(row.read(), PromptsConfig()))
            except RollbookError as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    fuzz(300, lambda random: damaged(random, FILES[name]) if random.random() < 0.97 else FILES[name], parse)


def test_a_parquet_column_whose_name_is_not_utf_8_is_refused(tmp_path):
    (tmp_path / "p.parquet").write_bytes(FILES["p.parquet"].replace(b"answer", b"answe\xe1"))
    with pytest.raises(RollbookError, match="cannot be read as Parquet"):
        PromptFile(tmp_path / "p.parquet")


def test_any_row():
    def make(random):
        return json.loads(json.dumps(altered(random, altered(random, random.choice([CHAT, CHAT, ROWS[0]])))))

    fuzz(4000, make, lambda row: stored(fields.extract(row, PromptsConfig())))


def test_any_prompt_path(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_bytes(LINES)
    monkeypatch.chdir(tmp_path)

    def make(random):
        text = as_argument(damaged(random, random.choice([b"a.jsonl@[1:-1]", b"*.jsonl", b"[ab].json?"])))
        return "data/" + text.replace("/", "").replace("..", "")

    def parse(text):
        path, _ = paths.split_slice(text)
        assert paths.files_of(path) == [Path("data/a.jsonl")]

    fuzz(600, make, parse, (RollbookError, OSError))  # the command line gives either as one line


def test_any_line_of_answers():
    row = {"response": "4", "label": "4", "prompt": "2 + 2", "tokens": [1, 2], "other": {"a": 1}}

    def make(random):
        line = json.dumps(altered(random, row) if random.random() < 0.5 else row).encode()
        return damaged(random, line) if random.random() < 0.5 else line

    fuzz(2000, make, lambda line: answers._group(line, answers.Keys("response", "label"), True))


@pytest.mark.parametrize(
    ("reward", "label"),
    [(maths.math, "1,200"), (maths.last_number, 1200), (texts.exact, "B"), (texts.f1, "B"), (texts.choice, "B")],
)
def test_any_response_gets_a_reward(reward, label, monkeypatch):
    monkeypatch.setattr(maths, "_equivalent", lambda *_, **__: False)  # math-verify is not ours
    responses = [b"<think>3/4</think><answer>B</answer>", rb"So $\boxed{1,200}$.", b"The answer is (B): -$1,200.00/1"]

    def parse(response):
        score = reward(response, label)
        assert 0 <= score <= 1
        if not score:
            raise RollbookError("it is wrong")

    fuzz(600, lambda random: damaged(random, random.choice(responses)).decode(errors="replace"), parse)
