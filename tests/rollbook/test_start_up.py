"""A process loads only the libraries that its job needs."""

import subprocess
import sys

import pytest

from rollbook.consumers.models import source

HEAVY = {"torch", "transformers", "numba", "polars", "pyarrow", "numpy"}


def heavy_imports(code):
    program = f"import sys; {code}; print(*sys.modules)"
    return HEAVY & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


@pytest.mark.parametrize(
    ("module", "needed"),
    [("roles.coordinator", set()), ("consumers.rewards.host", set()), ("roles.rollout", {"numpy", "pyarrow"})],
)
def test_a_role_imports_only_what_it_needs(module, needed):
    assert heavy_imports(f"import rollbook.{module}") <= needed


def test_a_run_s_tokenizer_is_the_model_s_and_loads_without_torch(tiny_model, tmp_path):
    source.adopt(tiny_model, tmp_path)
    ours, theirs = source.run_tokenizer(tmp_path), source.load_tokenizer(tiny_model)
    chat = [{"role": "user", "content": "Où est 7 + 5 ?"}]
    assert type(ours) is type(theirs)
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    load = f"from rollbook.roles.producer import Path, run_tokenizer; run_tokenizer(Path({str(tmp_path)!r}))"
    assert "torch" not in heavy_imports(f"{load}.apply_chat_template({chat!r})")
