"""`deepshard run`, which runs a script whose `import deepspeed` finds this engine."""

import argparse
import os
import re
import runpy
import sys
from pathlib import Path

from .launch import detect_launch

# It holds a package `deepspeed`, and the metadata that accelerate looks for, in the older format because a
# wheel drops a second .dist-info. Being on `sys.path` rather than in the environment, it reaches the workers
# of `multiprocessing`, but no program that the script starts.
_ALIAS = Path(__file__).parent / "alias"


def run(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "deepshard run", description="Run a Python script, in which `import deepspeed` finds this engine"
    )
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="start N processes on this machine, with torchrun"
    )
    parser.add_argument("-m", "--module", action="store_true", help="take the script as the name of a module")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script").required = False
    options = parser.parse_args(words)
    launch = detect_launch()
    if not options.module and not os.path.exists(options.script):
        parser.error(f"there is no script {options.script}")
    if options.ranks is not None:
        if options.ranks < 1 or launch.size > 1:
            parser.error("--ranks needs a number from 1, and cannot be combined with another launcher")
        _start_ranks(options.ranks, [*["-m"] * options.module, options.script, *options.arguments])

    if launch.size > 1:  # accelerate reads these before the engine exists
        os.environ.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.size))
        if launch.local_rank is not None:
            os.environ.setdefault("LOCAL_RANK", str(launch.local_rank))
        if address := os.environ.get("MASTER_ADDR") or launch.first_host():
            os.environ["MASTER_ADDR"] = address
            os.environ.setdefault("MASTER_PORT", str(launch.default_port()))
    sys.argv = [options.script, *options.arguments]
    if launch.size > 1 and not options.module and (flag := _local_rank_flag(Path(options.script))):
        sys.argv.insert(1, f"{flag}={os.environ.get('LOCAL_RANK', launch.rank)}")
    sys.path[:1] = [
        str(_ALIAS),
        os.getcwd() if options.module else str(Path(options.script).resolve().parent),
    ]
    if options.module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(options.script, run_name="__main__")


def _local_rank_flag(script: Path) -> str | None:
    """DeepSpeed's launcher passes --local_rank, and without it a script may take itself for the only rank.

    A script that was written for torchrun would refuse the flag, so only one that declares it gets it.
    """
    found = script.is_file() and re.search(
        rb"""add_argument\(\s*["'](--local[_-]rank)["']""", script.read_bytes()
    )
    return found[1].decode() if found else None


def _start_ranks(ranks: int, words: list[str]) -> None:
    """torchrun would give each rank one thread, however many cores there are."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    os.execv(sys.executable, [sys.executable, *torchrun, "-m", "--", "deepshard_cli", "run", *words])
