"""Running a script as two gloo ranks on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path


def run_two_ranks(script, folder, seconds=180):
    """Each gets its rank and `folder` as arguments."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen([sys.executable, script, rank, folder], env={**env, "RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(seconds) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
