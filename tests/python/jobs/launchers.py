"""Starts a job on this machine, as each launcher would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
SCRIPTS = Path(__file__).parent / "scripts"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def start(launcher, words, hosts="aa", cwd=None):
    """Returns the processes that run `python *words`. srun is imitated by the variables that it sets."""
    ranks = len(hosts)
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_PORT": free_port(),
    }
    python = [sys.executable, *map(str, words)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    step = {"SLURM_STEP_NUM_TASKS": str(ranks), "SLURM_STEP_NUM_NODES": "1"}
    jobs = {
        "python": [(python, {})],
        "torchrun": [([*torchrun, f"--nproc-per-node={ranks}", "--no-python", *python], {})],
        "mpirun": [(["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks), *python], {})],
        "srun": [
            (
                python,
                {
                    **step,
                    "SLURM_PROCID": str(rank),
                    "SLURM_LOCALID": str(rank),
                    "DEEPSHARD_HOST": hosts[rank],
                },
            )
            for rank in range(ranks)
        ],
    }
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    return [
        subprocess.Popen(command, cwd=cwd, env=environment | own, text=True, **streams)
        for command, own in jobs[launcher]
    ]


def finish(processes, succeeds=True):
    try:
        output = "".join(process.communicate(timeout=900)[0] for process in processes)
    finally:
        for process in processes:
            process.terminate()
    assert all(process.returncode == 0 for process in processes) == succeeds, output
    return output


def run(launcher, *words, cwd=None, succeeds=True):
    return finish(start(launcher, words, cwd=cwd), succeeds)
