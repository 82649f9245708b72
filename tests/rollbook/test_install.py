"""A plain install, outside the checkout, with only the dependencies that the package declares."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import assert_clean, command, sets

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv"]


def run(*arguments, folder=ROOT):
    return subprocess.check_output(list(map(str, arguments)), cwd=folder, text=True)


def wheel(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist")  # by way of the sdist
    return next((tmp_path / "dist").glob("*.whl"))


def git_url(tmp_path):
    """A repository of the working tree as it stands."""
    repository = tmp_path / "repository"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments, folder=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.xdist_group("real_model")
def test_the_demo_runs_beside_a_user_s_own_modules(tmp_path, source):
    environment, home = tmp_path / "environment", tmp_path / "home"
    run(*UV, "venv", "--python", sys.executable, environment)
    install = ["pip", "install", "--compile-bytecode", "--python", environment, "--constraint", "constraints.txt"]
    run(*UV, *install, source(tmp_path))
    home.mkdir()
    for name in ("pipeline", "schemas", "infra", "consumers", "producers", "torch"):
        (home / f"{name}.py").write_text("raise SystemExit('a module of the user was imported')")
    output = command(home, "demo", *sets({"train.steps": 1}), program=[environment / "bin/rollbook"])
    assert "12 trained" in output
    assert_clean(home / "runs/demo", trained=12)
    shutil.rmtree(environment)
