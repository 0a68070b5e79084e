"""Measure time and memory at one size and at ten times that: layers, tensors, steps and data."""

import argparse
import os
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from contestants import plugin_arguments
from measure import Result, take_turns, train, write_gpt

RANKS = 2
STAGE_3 = ["--set=zero_optimization.stage=3", "--set=zero_optimization.stage3_param_persistence_threshold=0"]
MESSAGES = ["--set=deepshard.transport=mpi"]
RECOMPUTE = ["--set=activation_checkpointing={}"]
BUDGET = ["--set=deepshard.memory_budget=8GB"]
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "AdamW"},
    "zero_optimization": {"stage": 2},
}


def with_layers(extra: list[str], count: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return train(CONFIG, [write_gpt(folder, count, width=64, length=64), *extra], RANKS, 5, False)


def with_tensors(extra: list[str], count: int) -> Result:
    arguments = [*plugin_arguments("scattered"), f"--model-option=tensors={count}", *extra]
    return train(CONFIG, arguments, RANKS, 5, False)


def with_steps(count: int, *extra: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return train(CONFIG, [write_gpt(folder, 2, width=64, length=64), *extra], RANKS, count, False)


def with_data(folder: str, gigabytes: int) -> Result:
    file = Path(folder, f"{gigabytes}.txt")
    if not file.exists():
        block = bytes(random.Random(0).choices(b"abcdefgh \n", k=10**6))
        with file.open("wb") as out:
            out.writelines(block for _ in range(1000 * gigabytes))
        os.sync()  # or the run would compete with the writing of the file
    return with_steps(1000, f"--data={file}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench growth", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--only", default="", metavar="WORD", help="only the rows with this word")
    parser.add_argument("--folder", default="/var/tmp", help="with 11 GB free, for the data")
    options = parser.parse_args()

    print("| What grows | Sizes | Seconds per step | Seconds until the first step | Peak MiB of a rank |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rows: dict[str, tuple[Callable[[int], Result], int]] = {
            "Layers, with activation checkpointing": (partial(with_layers, RECOMPUTE), 50),
            "Layers, with a memory budget": (partial(with_layers, BUDGET), 50),
            "Layers, at stage 3 on MPI": (partial(with_layers, RECOMPUTE + STAGE_3 + MESSAGES), 50),
            "Tensors": (partial(with_tensors, []), 1000),
            "Tensors, at stage 3": (partial(with_tensors, STAGE_3), 1000),
            "Tensors, at stage 3 on MPI": (partial(with_tensors, STAGE_3 + MESSAGES), 1000),
            "Steps": (with_steps, 500),
            "GB of data": (partial(with_data, folder), 1),
        }
        for name, (run, size) in rows.items():
            if options.only.lower() not in name.lower():
                continue
            sizes = {f"{count:,}": partial(run, count) for count in (size, 10 * size)}
            results = take_turns(sizes, options.rounds)
            cells = [name, ", ".join(sizes)]
            for field, form in (("step_seconds", ".3g"), ("first_step_seconds", ".1f"), ("rank_mib", ".0f")):
                medians = (median(getattr(r, field) for r in own) for own in results.values())
                cells.append(", ".join(format(value, form) for value in medians))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
