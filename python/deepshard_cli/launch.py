"""Reads what the launcher has put in the environment."""

import os
import subprocess
from typing import NamedTuple

# For each kind of launcher: the variables of the rank, of the number of ranks and of the local rank. The
# innermost launcher comes first, since torchrun may run under mpirun or srun, and mpirun under Slurm.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "open_mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}


class Launch(NamedTuple):
    kind: str
    rank: int
    size: int
    local_rank: int | None

    def first_host(self) -> str | None:
        """Returns the address of rank 0, if the launcher's variables tell it."""
        one_host = {
            "slurm": os.environ.get("SLURM_STEP_NUM_NODES") == "1",
            "open_mpi": os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(self.size),
            "mpich": os.environ.get("MPI_LOCALNRANKS") == str(self.size),
        }
        if one_host.get(self.kind):
            return "127.0.0.1"
        if self.kind == "slurm" and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
            return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
        return None

    def default_port(self) -> int:
        """Slurm's jobs may share a host, so each step of each job gets a port of its own."""
        if self.kind != "slurm":
            return 29500
        return (
            20000
            + (16 * int(os.environ.get("SLURM_JOB_ID", 0)) + int(os.environ.get("SLURM_STEP_ID", 0))) % 9000
        )


def detect_launch() -> Launch:
    found = [
        Launch(kind, int(os.environ[rank]), int(os.environ[size]), _number(local_rank))
        for kind, (rank, size, local_rank) in _VARIABLES.items()
        if rank in os.environ and size in os.environ
    ]
    # srun sets MPICH's variables too.
    if "SLURM_STEP_NUM_TASKS" in os.environ and "MPI_LOCALRANKID" not in os.environ:
        found = [launch for launch in found if launch.kind != "mpich"]
    # A script, or this package, may have copied another launcher's numbers into torchrun's variables.
    is_copy = len(found) > 1 and found[0].kind == "torchrun" and found[0][1:3] == found[1][1:3]
    if is_copy and "TORCHELASTIC_RUN_ID" not in os.environ:
        return found[1]
    return found[0] if found else Launch("none", 0, 1, 0)


def _number(variable: str) -> int | None:
    return int(os.environ[variable]) if variable in os.environ else None
