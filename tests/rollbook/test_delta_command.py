import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.pipeline.weights.cases import listing, save, versions


def delta(*arguments):
    return subprocess.run([sys.executable, "-m", "rollbook", "delta", *arguments], capture_output=True, text=True)


def test_the_applied_folder_loads_as_the_new_model(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    old, new, change, out = (tmp_path / name for name in ("old", "new", "delta", "out"))
    for folder in (old, new):
        for parameter in model.parameters():
            parameter.data += 1e-5 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
        shutil.copytree(tiny_model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        model.save_pretrained(folder, max_shard_size="20KB")
    for done in delta("make", old, new, change), delta("apply", old, change, out):
        assert (done.returncode, done.stderr) == (0, "")
        assert "weights changed" in done.stdout
    assert len(list(out.glob("*.safetensors"))) > 1
    assert listing(out) == listing(new)
    loaded = AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained(out).get_vocab() == AutoTokenizer.from_pretrained(new).get_vocab()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["make", "old", "missing", "delta"], "missing is not a folder"),
        (["apply", "old", "old/model.safetensors", "out"], "is not a weight delta"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(tmp_path, arguments, cause):
    save(tmp_path / "old", versions({"w": 10})[0])
    done = delta(arguments[0], *(tmp_path / name for name in arguments[1:]))
    assert done.returncode != 0
    [line] = done.stderr.splitlines()
    assert cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
