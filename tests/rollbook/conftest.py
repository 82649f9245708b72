import shutil

import pytest

from tests.support.commands import command, make_project


@pytest.fixture
def project(tmp_path, tiny_model):
    return make_project(tmp_path, tiny_model)


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory, tiny_model):
    folder = make_project(tmp_path_factory.mktemp("trained"), tiny_model)
    (folder / "output.txt").write_text(command(folder, "train", "config.toml"))
    return folder


@pytest.fixture
def finished(trained_project, tmp_path):
    """A copy of a project whose `runs/config` has trained its four steps."""
    return shutil.copytree(trained_project, tmp_path / "copy")
