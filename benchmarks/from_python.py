"""Times the Python package against the C++ command, and against DeepSpeed on models of Transformers."""

import argparse
import json
import math
import os
import sys
from functools import partial

from contestants import PEER_ENVIRONMENT, TORCHRUN, Case, run_deepshard
from measure import HERE, Result, execute, race

WORKLOADS = ["gpt2", "hf-gpt2", "hf-gpt2-long", "hf-llama", "hf-llama-long"]


def run_script(peer: str, workload: str, stage: int, steps: int) -> Result:
    """Both engines run the same script."""
    python = sys.executable if peer == "deepshard" else os.environ["PEER_PYTHON"]
    command = [python, *TORCHRUN[1:], str(HERE / "peers/peer_bench.py"), f"--peer={peer}"]
    command += [f"--workload={workload}", f"--stage={stage}", f"--steps={steps}"]
    output = execute(command, PEER_ENVIRONMENT, weigh=False).output
    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"peer"')))
    return Result(report["step_s"], report["peak_pss_mib"])


def run_command(stage: int, steps: int) -> Result:
    """Measuring the command's memory would slow it, so that is left out."""
    return Result(run_deepshard(Case("gpt2", stage), [], steps, weigh=False).step_seconds, math.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for workload in args.workloads:
        steps = 2 if workload.endswith("long") else 8
        ours = partial(run_script, "deepshard", workload, args.stage, steps)
        if workload == "gpt2":
            command = partial(run_command, args.stage, steps)
            contestants = {"the command": command, "from Python": ours}
        else:
            contestants = {
                "deepshard": ours,
                "DeepSpeed": partial(run_script, "deepspeed", workload, args.stage, steps),
            }
        race(f"{workload}, stage {args.stage}", contestants, args.rounds)


if __name__ == "__main__":
    main()
