import pytest

from rollbook.infra.store import FileStore
from tests.support.episodes import Rig


@pytest.fixture
def rig(tmp_path):
    (tmp_path / "run").mkdir()
    return Rig(FileStore(tmp_path / "run"), tmp_path)
