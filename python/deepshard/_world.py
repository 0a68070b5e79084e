"""Connects the ranks, for the engine and for `torch.distributed`."""

import atexit
import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from deepshard_cli.launch import Launch, detect_launch

from . import _C
from .accelerator import get_accelerator

DEFAULT_TIMEOUT = timedelta(minutes=30)
# The engine has deadlines of its own, and names the rank that is missing.
_NO_TIMEOUT = timedelta(days=365)

_group: _C.Group | None = None


def world() -> _C.Group:
    """Collective the first time. Returns the engine's group of all ranks."""
    if _group is None or not dist.is_initialized():
        connect()
    assert _group is not None
    return _group


def connect(
    backend: str | None = None,
    port: int | None = None,
    timeout: timedelta = DEFAULT_TIMEOUT,
    init_method: str | None = None,
    rank: int = -1,
    size: int = -1,
) -> None:
    """Starts whichever of the two is missing: the engine's group, or PyTorch's default group."""
    global _group
    launch = detect_launch()
    if _group is None and init_method is None and _uses_mpi(launch):
        _group = _C.Group.connect_mpi()
    if not dist.is_initialized():
        if get_accelerator().device_name() == "cuda" and backend in (None, "nccl"):
            backend = "cpu:gloo,cuda:nccl"
        launch = launch._replace(
            rank=rank if rank >= 0 else launch.rank, size=size if size > 0 else launch.size
        )
        store = None if init_method is not None else _open_store(launch, port, timeout)
        dist.init_process_group(
            backend or "gloo", init_method, timeout, world_size=launch.size, rank=launch.rank, store=store
        )
    if _group is None:
        _group = _connect_gloo()
    if (_group.rank, _group.size) != (dist.get_rank(), dist.get_world_size()):
        raise _C.Error(
            f"this process is rank {dist.get_rank()} of {dist.get_world_size()} for torch.distributed, but "
            f"rank {_group.rank} of {_group.size} for the engine; give both the ranks of the launcher"
        )
    if launch.size > 1 and _group.size == 1:
        raise _C.Error(
            f"{launch.size} processes were launched, but torch.distributed has one, so each would train "
            "alone; let deepshard.init_distributed() start it"
        )
    _export_ranks(_group, launch)


def _uses_mpi(launch: Launch) -> bool:
    """MPI is used if its own launcher has started exactly these ranks."""
    library = _C.mpi_version()
    matches = launch.kind == ("open_mpi" if library.startswith("Open MPI") else "mpich")
    agrees = not dist.is_initialized() or (dist.get_rank(), dist.get_world_size()) == launch[1:3]
    return bool(library) and matches and agrees and launch.size > 1


def _open_store(launch: Launch, port: int | None, timeout: timedelta) -> dist.Store:
    if launch.size == 1:
        return dist.HashStore()
    if _group is not None:
        return _open_store_through(_group, timeout)
    if not (address := os.environ.get("MASTER_ADDR") or launch.first_host()):
        raise _C.Error(
            f"the {launch.size} ranks cannot find each other; set MASTER_ADDR to the host of rank 0"
        )
    os.environ["MASTER_ADDR"] = address
    os.environ.setdefault("MASTER_PORT", str(port or launch.default_port()))
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=timeout))
    return dist.PrefixStore("default_pg", store)


def _open_store_through(group: _C.Group, timeout: timedelta) -> dist.Store:
    """The ranks are connected already, so rank 0 can take any free port and tell the others."""
    hosts = group.gather_text(socket.gethostname(), "the hosts")
    is_local = (
        len(set(hosts)) == 1 and int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", group.size)) == group.size
    )
    address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if is_local else hosts[0])
    server = (
        socket.create_server(("127.0.0.1" if address == "127.0.0.1" else "", 0)) if group.rank == 0 else None
    )
    port = int(group.gather_text(str(server.getsockname()[1]) if server else "", "the store's port")[0])
    descriptor = server.detach() if server else None
    return dist.TCPStore(address, port, group.size, group.rank == 0, timeout, master_listen_fd=descriptor)


def _connect_gloo() -> _C.Group:
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:
        return _C.Group()
    # The store's server may belong to `shared`, which the function below therefore keeps alive. A restarted
    # torchrun job may still find the keys of its previous attempt.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    shared = dist.PrefixStore(f"attempt-{attempt}", dist.distributed_c10d._get_default_store())

    def make_backend(prefix: str, member: int, members: int) -> Any:
        return dist.ProcessGroupGloo(dist.PrefixStore(prefix, shared), member, members, _NO_TIMEOUT)

    atexit.register(_keep_store_for_others, shared, rank, size, os.getpid())
    # The clone has a connection of its own, which the application's waits cannot block.
    return _C.Group.connect_gloo(shared.clone(), make_backend, rank, size)


def _keep_store_for_others(store: dist.Store, rank: int, size: int, process: int) -> None:
    """Without torchrun, rank 0 serves the store. If it ended first, the others would print errors."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or os.getpid() != process:
        return
    with contextlib.suppress(RuntimeError):
        store.set(f"deepshard/exiting/{rank}", "1")
        if rank == 0 and not hasattr(sys, "last_value"):
            store.wait([f"deepshard/exiting/{other}" for other in range(size)], timedelta(seconds=30))


def _export_ranks(group: _C.Group, launch: Launch) -> None:
    """Sets the variables that scripts read, as DeepSpeed does, and selects this rank's GPU."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("RANK") != str(group.rank):
        os.environ["RANK"], os.environ["WORLD_SIZE"] = str(group.rank), str(group.size)
        os.environ.setdefault(
            "LOCAL_RANK", str(group.rank if launch.local_rank is None else launch.local_rank)
        )
    if get_accelerator().device_name() == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def require_same_ranks_in_accelerate(group: _C.Group) -> None:
    """On CPUs, accelerate may count one process on every rank, and would not divide the data."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.AcceleratorState._shared_state:
        return
    theirs = state.PartialState()
    if (theirs.process_index, theirs.num_processes) != (group.rank, group.size):
        raise _C.Error(
            f"accelerate takes this process for rank {theirs.process_index} of {theirs.num_processes}, but "
            f"it is rank {group.rank} of {group.size}, so the ranks would not divide the data correctly. On "
            "CPUs, pass use_cpu=True to TrainingArguments, or call accelerate.PartialState(cpu=True) "
            "before creating the Accelerator"
        )


@contextlib.contextmanager
def fail_together(group: _C.Group, label: str) -> Iterator[None]:
    """Collective. If the block raises on any rank, it raises on all."""
    try:
        yield
    except Exception as error:
        group.gather_text(json.dumps(f"{type(error).__name__}: {error}"), label)
        raise
    for rank, message in enumerate(group.gather_text("", label)):
        if message:
            raise _C.Error(f"on rank {rank}: {json.loads(message)}")
