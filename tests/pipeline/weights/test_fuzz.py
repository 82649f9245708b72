import json
import os
import subprocess
import sys


def test_no_damaged_delta_takes_the_decoder_outside_a_buffer(tmp_path, pytestconfig):
    """Compiled for a generic processor, which also tests the kernels where there are no wide vectors."""
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-m", "tests.pipeline.weights.fuzz", "1000", "BF16"]
    done = subprocess.run(command, env=os.environ | settings, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes["bounds are checked"]
    assert outcomes["applied"] >= 3
    assert min(outcomes["malformed"], outcomes["wrong result"]) > 500
