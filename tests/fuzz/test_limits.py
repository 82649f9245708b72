import json
import os
import subprocess
import sys

import pytest

ROW, DEPTH = "larger than 16 MiB", "nested more than 64 deep"
REFUSALS = {
    **dict.fromkeys(["a JSONL row", "a gzipped row", "a zstd row", "a CSV row", "a quoted CSV cell"], ROW),
    **dict.fromkeys(["a Parquet row", "a row of answers"], ROW),
    **dict.fromkeys(["65 levels", "a million levels", "a million levels in a document"], DEPTH),
    **dict.fromkeys(["a request", "a request with no length", "a compressed request"], "413"),
    "a request that claims a huge list": "400",
    **dict.fromkeys(["a gateway request", "a compressed gateway request"], "413"),
    "a reward service's answer": "more than 1 MiB",
    "a long prompt": "characters",
    "an evaluation set": "more than 32 MiB",
    "a JSON document": "over 256 MiB",
    "a config file": "too large",
    "evaluation sets": "<= 64",
    "samples": "<= 4096",
    "workers": "<= 256",
    "ranks": "<= 64",
}


@pytest.mark.slow
def test_input_past_each_limit_is_refused_under_a_cap_on_memory_and_cpu_time(tmp_path, pytestconfig):
    lean = {"ARROW_DEFAULT_MEMORY_POOL": "system", "POLARS_MAX_THREADS": "1", "OMP_NUM_THREADS": "1"}  # reserve little
    command = [sys.executable, "-m", "tests.fuzz.limits", tmp_path]
    done = subprocess.run(command, env=os.environ | lean, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    outcomes = dict(map(json.loads, done.stdout.splitlines()))
    assert outcomes.pop("a control that reads it all", done.stderr) == "raised MemoryError()"
    assert outcomes.keys() == REFUSALS.keys()
    wrong = {case: it[:300] for case, it in outcomes.items() if not (it.startswith("refused") and REFUSALS[case] in it)}
    assert not wrong, json.dumps(wrong, indent=1)
