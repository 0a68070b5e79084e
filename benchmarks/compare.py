"""Compare the step time and peak memory of `deepshard train` with DeepSpeed's and DDP's.

Every contestant gets 2 ranks of one thread. They take turns in each round, so that a change in the
machine's speed hits all alike, and the median of the rounds' ratios is reported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
WARMUP_STEPS = 2
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,openib,uct,ofi",
}
# Huge pages spare the peers most of their page faults.
PEER_ENVIRONMENT = ENVIRONMENT | {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
}


@dataclass(frozen=True)
class Workload:
    preset: str
    sequence: int
    micro_batch: int


# By their names in peers/models.py.
WORKLOADS = {"gpt2": Workload("gpt2", 128, 1), "gpt-mini": Workload("gpt2-mini", 256, 4)}


@dataclass(frozen=True)
class Result:
    step_seconds: float
    peak_mib: float


def tree_peak_mib(process: int) -> float:
    """The high-water marks of the childless processes below this one, which are the ranks."""
    folder = Path("/proc", str(process))
    try:
        children = [int(n) for file in folder.glob("task/*/children") for n in file.read_text().split()]
        if children:
            return sum(map(tree_peak_mib, children))
        return int((folder / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return 0  # it has just ended


def execute(command: list[str], environment: dict[str, str]) -> tuple[str, float]:
    """Returns the output, and the ranks' peak resident memory."""
    peaks = [0.0]
    ended = threading.Event()
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:

        def watch() -> None:
            while not ended.wait(0.2):
                peaks.append(tree_peak_mib(job.pid))

        threading.Thread(target=watch, daemon=True).start()
        output = job.communicate()[0]
        ended.set()
    if job.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return output, max(peaks)


def run_deepshard(options: argparse.Namespace) -> Result:
    workload = WORKLOADS[options.workload]
    config = {
        "train_micro_batch_size_per_gpu": workload.micro_batch,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "bf16": {"enabled": options.dtype == "bf16"},
        "zero_optimization": {"stage": options.stage},
    }
    with tempfile.TemporaryDirectory() as folder:
        config_file, metrics = Path(folder, "ds_config.json"), Path(folder, "metrics.jsonl")
        config_file.write_text(json.dumps(config))
        command = "mpirun --oversubscribe --bind-to none -np 2 deepshard train".split()
        command += [f"--config={config_file}", f"--metrics={metrics}", f"--model={workload.preset}"]
        command += [f"--data={HERE.parent / 'tests/reference/text.txt'}", f"--seq-len={workload.sequence}"]
        command += [f"--steps={WARMUP_STEPS + options.steps}", *(f"--set={text}" for text in options.set)]
        _, peak = execute(command, ENVIRONMENT)
        seconds = [json.loads(line)["seconds"] for line in metrics.read_text().splitlines()]
    return Result(median(seconds[WARMUP_STEPS:]), peak)


def run_peer(peer: str, options: argparse.Namespace) -> Result:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", str(HERE / "peers/peer_bench.py")]
    command += [f"--peer={peer}"]
    command += [f"--{name}={getattr(options, name)}" for name in ("workload", "stage", "dtype", "steps")]
    output, peak = execute(command, PEER_ENVIRONMENT)
    report = next(line for line in output.splitlines() if line.startswith('{"peer"'))
    return Result(json.loads(report)["step_s"], peak)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--peers", nargs="*", choices=["deepspeed", "ddp", "fsdp2"])
    parser.add_argument("--stage", type=int, choices=range(3), default=2)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--steps", type=int, choices=range(1, 1000), default=5, metavar="N")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="for deepshard")
    parser.set_defaults(peers=["deepspeed", "ddp"])
    options = parser.parse_args()

    results: dict[str, list[Result]] = {name: [] for name in ["deepshard", *options.peers]}
    for number in range(1, options.rounds + 1):
        for name, rounds in results.items():
            rounds.append(run_deepshard(options) if name == "deepshard" else run_peer(name, options))
            print(f"round {number}: {name} {rounds[-1].step_seconds:.3f} s", file=sys.stderr, flush=True)

    print("| | Seconds per step | Ratio (lowest to highest) | Peak MiB |\n|---|---|---|---|")
    for name, rounds in results.items():
        ratios = [a.step_seconds / b.step_seconds for a, b in zip(rounds, results["deepshard"])]
        print(
            f"| {name} | {median(r.step_seconds for r in rounds):.2f} "
            f"| {median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}) "
            f"| {median(r.peak_mib for r in rounds):.0f} |"
        )


if __name__ == "__main__":
    main()
