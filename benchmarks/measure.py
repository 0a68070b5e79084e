"""Runs contestants in alternating rounds, and reports their step time and peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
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


@dataclass(frozen=True)
class Result:
    step_seconds: float
    peak_mib: float
    first_step_seconds: float = 0  # from the start of the job
    rank_mib: float = 0  # the largest resident set of any one process


def tree_mib(process: int) -> float:
    """The proportional set size of a process and its descendants, which counts shared pages once."""
    folder = Path("/proc", str(process))
    try:
        children = [int(n) for file in folder.glob("task/*/children") for n in file.read_text().split()]
        own = int((folder / "smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return 0  # it has just ended
    return own + sum(map(tree_mib, children))


@dataclass(frozen=True)
class Job:
    output: str
    peak_mib: float
    rank_mib: float


def execute(command: list[str], environment: dict[str, str], weigh: bool = True) -> Job:
    """With `weigh`, it also finds the whole job's peak memory. Reading that slows the job a little."""
    peaks = [0.0]
    ended = threading.Event()
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:

        def watch() -> None:
            while weigh and not ended.wait(0.1):
                peaks.append(tree_mib(job.pid))

        threading.Thread(target=watch, daemon=True).start()
        output = job.stdout.read() if job.stdout else ""
        ended.set()
        _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return Job(output, max(peaks), usage.ru_maxrss / 1024)


def write_gpt(folder: str, layers: int, width: int, length: int) -> str:
    """A GPT-2 over bytes, without dropout. Returns the argument that trains it."""
    shape = {"n_layer": layers, "n_embd": width, "n_head": max(1, width // 64), "n_positions": length}
    rest = {"model_type": "gpt2", "vocab_size": 256, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
    Path(folder, "config.json").write_text(json.dumps(shape | rest))
    return f"--model={folder}"


def mpirun(ranks: int) -> list[str]:
    return ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]


def train_command(folder: str, config: Mapping[str, object], arguments: list[str], steps: int) -> list[str]:
    """Writes the config into the folder. The metrics go there too."""
    Path(folder, "ds_config.json").write_text(json.dumps(config))
    command = ["deepshard", "train", "--device=cpu", f"--steps={steps}"]
    if not any(argument.startswith("--output=") for argument in arguments):
        command.append("--no-save")
    command += [f"--config={folder}/ds_config.json", f"--metrics={folder}/metrics.jsonl"]
    has_data = any(argument.startswith("--data=") for argument in arguments)
    return command + arguments + ([] if has_data else [f"--data={HERE.parent / 'tests/reference/text.txt'}"])


def read_seconds(folder: str) -> list[float]:
    return [json.loads(line)["seconds"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def train(
    config: Mapping[str, object],
    arguments: list[str],
    ranks: int,
    steps: int,
    weigh: bool = True,
    threads: int = 1,
) -> Result:
    """Times `deepshard train`, after a warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        command = mpirun(ranks) + train_command(folder, config, arguments, WARMUP_STEPS + steps)
        start = time.time()
        job = execute(command, ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}, weigh)
        seconds = read_seconds(folder)
        # The file was last written at the end of the last step.
        first = Path(folder, "metrics.jsonl").stat().st_mtime - start - sum(seconds[1:])
    return Result(median(seconds[WARMUP_STEPS:]), job.peak_mib, first, job.rank_mib)


def spread(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def take_turns(contestants: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in contestants}
    for number in range(1, rounds + 1):
        for name, run in contestants.items():
            result = run()
            results[name].append(result)
            print(f"round {number}: {name} {result.step_seconds:.3f} s", file=sys.stderr, flush=True)
    return results


def race(heading: str, contestants: Mapping[str, Callable[[], Result]], rounds: int) -> None:
    """Prints a table. Ratios are to the first contestant's time in the same round."""
    results = take_turns(contestants, rounds)
    print(f"| {heading} | Seconds per step | Ratio (lowest to highest) | Peak MiB |\n|---|---|---|---|")
    first = next(iter(results.values()))
    for name, own in results.items():
        ratios = [a.step_seconds / b.step_seconds for a, b in zip(own, first)]
        print(
            f"| {name} | {median(r.step_seconds for r in own):.2f} "
            f"| {spread(ratios)} | {median(r.peak_mib for r in own):.0f} |"
        )
