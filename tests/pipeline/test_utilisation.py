import json
import subprocess
import sys

SMALL = "--engines 2 --slots 16 --groups 8 --concurrency 8 --median-tokens 100 --max-new-tokens 819 --prompt-tokens 10"
QUICK = "--train-rate 2500 --pause-seconds 0.025 --publish-seconds 0.25 --save-seconds 10 --warm-up 2 --steps 6"


def test_simulated_engines_stay_busy_through_a_long_tail_only_in_asynchronous_mode(pytestconfig):
    command = [
        sys.executable,
        pytestconfig.rootpath / "benchmarks/utilisation.py",
        "--json",
        *f"{SMALL} {QUICK}".split(),
    ]
    [found] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    assert found["busy"] >= 0.95 > 0.5 > found["peer_busy"]
    assert found["ratio"] >= 2
