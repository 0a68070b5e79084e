"""Compare the training time that a checkpoint of GPT-2 124M costs with DeepSpeed's, in alternating rounds."""

import argparse
import json
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

from contestants import PEER_ENVIRONMENT, TORCHRUN
from measure import HERE, WARMUP_STEPS, execute, train

PERIOD = 8  # steps
SAVES = 3


def time_deepshard(stage: int, folder: str) -> tuple[float, float, float]:
    """Returns the seconds for which a checkpoint stops training, until it is on disk, and its total cost."""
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

    # From the end of one step to the end of the next, so that all work for a checkpoint is included.
    periods = list(pairwise(end for _, end in spans("update")))
    writes = spans("writing a save")
    seconds = [stop - start for start, stop in periods]
    stalls, losses = [], []
    for begin, end in writes:
        first = max(i for i, (start, _) in enumerate(periods) if start < begin)
        count = sum(start < end for start, _ in periods[first:])
        resumed = min(start for start, _ in spans("forward") if start > begin)
        later = sum(stop - start for start, stop in spans("securing a save") if resumed < start < end)
        stalls.append(resumed - periods[first][0] + later)
        usual = median(seconds[first - 3 : first] + seconds[first + count : first + count + 3])
        losses.append(sum(seconds[first : first + count]) - count * usual)
    return median(stalls), median(end - begin for begin, end in writes), median(losses)


def time_deepspeed(stage: int, folder: str) -> tuple[float, float]:
    """Returns the seconds of the call, and those until its files are on disk."""
    command = [*TORCHRUN, str(HERE / "peers/peer_save.py")]
    command += [f"--stage={stage}", f"--saves={SAVES}", f"--folder={folder}"]
    output = execute(command, PEER_ENVIRONMENT).output
    call, synced = output.split("save seconds ")[1].split()[:2]
    return float(call), float(synced)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench save", description=__doc__)
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--folder", default="/var/tmp", help="on a disk with 6 GiB free")
    options = parser.parse_args()

    rows = []
    for number in range(1, options.rounds + 1):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            stall, writing, loss = time_deepshard(options.stage, folder)
        os.sync()
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            theirs, synced = time_deepspeed(options.stage, folder)
        os.sync()
        rows.append((stall, writing, loss, theirs, synced, stall / theirs))
        print(f"round {number}: {stall:.3f} s against {theirs:.3f} s", file=sys.stderr, flush=True)
    stall, writing, loss, theirs, synced, share = (median(column) for column in zip(*rows))
    print("| Engine | Seconds for which training stops | Seconds until the checkpoint is on disk |")
    print("|---|---|---|")
    print(f"| deepshard | {stall:.2f} | {writing:.2f} |\n| DeepSpeed | {theirs:.2f} | {synced:.2f} |\n")
    shares = [row[-1] for row in rows]
    print(f"The stall is {share:.2f} of DeepSpeed's ({min(shares):.2f} to {max(shares):.2f}).")
    print(f"With the slowing of the steps that it overlaps, a checkpoint costs {loss:.2f} s.")


if __name__ == "__main__":
    main()
