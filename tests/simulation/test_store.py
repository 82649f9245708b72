from pathlib import Path

from rollbook.infra.store import FileStore
from tests.simulation.disk import ROOT
from tests.simulation.schedule import simulator


def test_a_file_outlasts_a_power_cut_in_a_folder_whose_maker_died_before_syncing_it():
    with simulator() as it:
        it.run(0)
        Path(ROOT, "new", "deep").mkdir(parents=True)
        FileStore(Path(ROOT)).put("new/deep/file", [b"acknowledged"])
        it.cluster.disk.lose_power()
        assert FileStore(Path(ROOT)).get("new/deep/file") == b"acknowledged"
