"""Compare the step time and peak memory of `deepshard train` with DeepSpeed's and DDP's.

Every contestant gets 2 ranks of one thread. They take turns in each round, so that a change in the
machine's speed hits all alike, and the median of the rounds' ratios is reported.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import partial

from measure import ENVIRONMENT, HERE, Result, execute, race, train

# Huge pages spare the peers most of their page faults.
PEER_ENVIRONMENT = ENVIRONMENT | {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]


@dataclass(frozen=True)
class Workload:
    preset: str
    sequence: int
    micro_batch: int


# By their names in peers/models.py.
WORKLOADS = {"gpt2": Workload("gpt2", 128, 1), "gpt-mini": Workload("gpt2-mini", 256, 4)}


def run_deepshard(options: argparse.Namespace) -> Result:
    workload = WORKLOADS[options.workload]
    config = {
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "bf16": {"enabled": options.dtype == "bf16"},
        "zero_optimization": {"stage": options.stage},
    }
    arguments = [f"--model={workload.preset}", f"--seq-len={workload.sequence}"]
    return train(config, arguments + [f"--set={text}" for text in options.set], 2, options.steps)


def run_peer(peer: str, options: argparse.Namespace) -> Result:
    command = [*TORCHRUN, str(HERE / "peers/peer_bench.py"), f"--peer={peer}"]
    command += [f"--{name}={getattr(options, name)}" for name in ("workload", "stage", "dtype", "steps")]
    output, peak = execute(command, PEER_ENVIRONMENT)
    report = next(line for line in output.splitlines() if line.startswith('{"peer"'))
    return Result(json.loads(report)["step_s"], peak)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--peers", nargs="*", choices=["deepspeed", "ddp", "fsdp2"])
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--steps", type=int, choices=range(1, 1000), default=5, metavar="N")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="for deepshard")
    parser.set_defaults(peers=["deepspeed", "ddp"])
    options = parser.parse_args()

    peers = {name: partial(run_peer, name, options) for name in options.peers}
    race({"deepshard": partial(run_deepshard, options), **peers}, options.rounds)


if __name__ == "__main__":
    main()
