"""Runs contestants in alternating rounds, and reports their step time and peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import threading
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


def tree_mib(process: int) -> float:
    """The proportional set size of a process and its descendants, which counts shared pages once."""
    folder = Path("/proc", str(process))
    try:
        children = [int(n) for file in folder.glob("task/*/children") for n in file.read_text().split()]
        own = int((folder / "smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return 0  # it has just ended
    return own + sum(map(tree_mib, children))


def execute(command: list[str], environment: dict[str, str]) -> tuple[str, float]:
    """Returns the output, and the job's peak memory."""
    peaks = [0.0]
    ended = threading.Event()
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:

        def watch() -> None:
            while not ended.wait(0.25):
                peaks.append(tree_mib(job.pid))

        threading.Thread(target=watch, daemon=True).start()
        output = job.communicate()[0]
        ended.set()
    if job.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return output, max(peaks)


def train(config: Mapping[str, object], arguments: list[str], ranks: int, steps: int) -> Result:
    """Times `deepshard train`, after a warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        config_file, metrics = Path(folder, "ds_config.json"), Path(folder, "metrics.jsonl")
        config_file.write_text(json.dumps(config))
        command = f"mpirun --oversubscribe --bind-to none -np {ranks} deepshard train".split()
        command += [f"--config={config_file}", f"--metrics={metrics}", f"--steps={WARMUP_STEPS + steps}"]
        command += ["--device=cpu", f"--data={HERE.parent / 'tests/reference/text.txt'}", *arguments]
        _, peak = execute(command, ENVIRONMENT)
        seconds = [json.loads(line)["seconds"] for line in metrics.read_text().splitlines()]
    return Result(median(seconds[WARMUP_STEPS:]), peak)


def take_turns(contestants: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in contestants}
    for number in range(1, rounds + 1):
        for name, run in contestants.items():
            result = run()
            results[name].append(result)
            print(f"round {number}: {name} {result.step_seconds:.3f} s", file=sys.stderr, flush=True)
    return results


def race(contestants: Mapping[str, Callable[[], Result]], rounds: int) -> None:
    """Prints a table. Ratios are to the first contestant's time in the same round."""
    results = take_turns(contestants, rounds)
    print("| | Seconds per step | Ratio (lowest to highest) | Peak MiB |\n|---|---|---|---|")
    first = next(iter(results.values()))
    for name, own in results.items():
        ratios = [a.step_seconds / b.step_seconds for a, b in zip(own, first)]
        print(
            f"| {name} | {median(r.step_seconds for r in own):.2f} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {median(r.peak_mib for r in own):.0f} |"
        )
