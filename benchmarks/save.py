"""Compare the training time that a save of GPT-2 124M costs with DeepSpeed's, in alternating rounds."""

import argparse
import json
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from compare import PEER_ENVIRONMENT, TORCHRUN
from measure import HERE, WARMUP_STEPS, execute, train

PERIOD = 8  # steps
SAVES = 4


def time_deepshard(stage: int, folder: str) -> tuple[float, float]:
    """Returns the seconds that a save adds to the steps that it overlaps, and those until it is on disk."""
    timeline = Path(folder, "timeline.json")
    steps = (SAVES + 1) * PERIOD
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {"stage": stage},
        "deepshard": {"timeline": {"path": str(timeline), "steps": steps}},
    }
    arguments = ["--model=gpt2", "--seq-len=128", f"--output={folder}/run", f"--save-every={PERIOD}"]
    train(config, [*arguments, "--keep-last=1"], 2, steps - WARMUP_STEPS)
    events = json.loads(timeline.read_text())["traceEvents"]

    def spans(name: str) -> list[tuple[float, float]]:
        own = [event for event in events if event["name"] == name and event["pid"] == 1]
        return [(event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6) for event in own]

    # From the end of one update to the end of the next, so that all work for a save lies within.
    periods = list(pairwise(end for _, end in spans("update")))
    writes = spans("writing a save")
    stalls = []
    for begin, end in writes:
        first = max(i for i, (start, _) in enumerate(periods) if start < begin)
        count = sum(start < end for start, _ in periods[first:])
        seconds = [stop - start for start, stop in periods]
        usual = median(seconds[first - 3 : first] + seconds[first + count : first + count + 3])
        stalls.append(sum(seconds[first : first + count]) - count * usual)
    return median(stalls), median(end - begin for begin, end in writes)


def time_deepspeed(stage: int, folder: str) -> float:
    command = [*TORCHRUN, str(HERE / "peers/peer_save.py")]
    output, _ = execute([*command, f"--stage={stage}", f"--saves={SAVES}", f"--folder={folder}"], PEER_ENVIRONMENT)
    return float(output.split("save seconds ")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench save", description=__doc__)
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--folder", default="/var/tmp", help="on a disk with 6 GiB free")
    options = parser.parse_args()

    rows = []
    for number in range(1, options.rounds + 1):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            stall, writing = time_deepshard(options.stage, folder)
        os.sync()
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            theirs = time_deepspeed(options.stage, folder)
        os.sync()
        rows.append((stall, writing, theirs, stall / theirs))
        print(f"round {number}: {stall:.3f} s against {theirs:.3f} s", file=sys.stderr, flush=True)
    stalls, writings, peers, shares = zip(*rows)
    print("| Stall, s | Until on disk, s | DeepSpeed's save, s | Share (lowest to highest) |\n|---|---|---|---|")
    print(f"| {median(stalls):.2f} | {median(writings):.2f} | {median(peers):.2f} ", end="")
    print(f"| {median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f}) |")


if __name__ == "__main__":
    main()
