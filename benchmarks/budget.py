"""Train at three memory budgets, between recomputing everything and keeping everything.

The peak is the largest resident set that a rank has had, as the system reports it.
"""

import argparse
import sys
import tempfile
from functools import partial
from statistics import median

from measure import Result, spread, take_turns, train, write_gpt

RANKS = 2
SHARES = (0.25, 0.5, 0.75)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench budget", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument("--steps", type=int, choices=range(1, 1000), default=4, metavar="N")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        arguments = [write_gpt(folder, layers=24, width=128, length=256)]
        arguments += [f"--set={setting}" for setting in options.set]

        def run(extra: dict[str, object], steps: int = options.steps) -> Result:
            config = {"train_micro_batch_size_per_gpu": 16, "optimizer": {"type": "AdamW"}}
            return train(config | {"zero_optimization": {"stage": 2}} | extra, arguments, RANKS, steps, False)

        recompute: dict[str, object] = {"activation_checkpointing": {}}
        least, most = run(recompute, 1).rank_mib, run({}, 1).rank_mib
        budgets = {f"{mib}MiB": mib for mib in (round(least + share * (most - least)) for share in SHARES)}
        contestants = {"Recompute all": partial(run, recompute)}
        contestants |= {name: partial(run, {"deepshard": {"memory_budget": name}}) for name in budgets}
        results = take_turns(contestants | {"Keep all": partial(run, {})}, options.rounds)

    print("| Budget | Peak MiB of a rank | Seconds per step | Ratio (lowest to highest) |\n|---|---|---|---|")
    peaks = {name: max(r.rank_mib for r in own) for name, own in results.items()}
    for name, own in results.items():
        ratios = [a.step_seconds / b.step_seconds for a, b in zip(own, results["Recompute all"])]
        seconds = median(r.step_seconds for r in own)
        print(f"| {name} | {peaks[name]:.0f} | {seconds:.2f} | {spread(ratios)} |")
    if any(peaks[name] > mib for name, mib in budgets.items()):
        sys.exit("a budget was exceeded")


if __name__ == "__main__":
    main()
