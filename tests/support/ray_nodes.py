"""Holds up a Ray cluster of several nodes, in a process whose environment is the cluster's: FOLDER CPUS…"""

import json
import os
import signal
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

folder, small = Path(sys.argv[1]), {"object_store_memory": 80_000_000, "dashboard_agent_listen_port": 0}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **small})
raylets = []
for number, cpus in enumerate(sys.argv[2:]):
    os.environ["XDG_CACHE_HOME"] = str(folder / f"node-{number}")
    raylets.append(cluster.add_node(num_cpus=int(cpus), **small).all_processes["raylet"][0].process.pid)
(folder / "staged").write_text(json.dumps([cluster.address, raylets]))
(folder / "staged").rename(folder / "up.json")
signal.pause()
