"""Compare deepshard's step time, peak memory and time to the first step with its peers'.

Every contestant gets 2 ranks of one thread. They take turns, so that a change in the machine's speed hits all
alike, and the median of the rounds' ratios is reported. The whole suite takes about an hour.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from chart import Bars, draw
from contestants import (
    MICRO_BATCHES,
    PEERS,
    Case,
    count_work,
    multiplies_bf16,
    run_deepshard,
    run_lower_bound,
    run_on_threads,
    run_peer,
)
from measure import Result, spread, take_turns

SUITE = {
    Case("smollm2", dtype="bf16"): ["deepspeed", "compiled"],
    Case("gpt2-long", dtype="bf16"): ["deepspeed", "compiled"],
    Case("gpt2"): ["deepspeed", "ddp", "fsdp2"],
    Case("gpt2", stage=3): ["deepspeed", "fsdp2"],
    Case("gpt-mini"): ["deepspeed", "ddp", "compiled"],
    Case("seq2seq"): ["deepspeed", "ddp", "compiled"],
    Case("unet"): ["deepspeed", "ddp", "compiled"],
    Case("resnet"): ["deepspeed", "ddp", "compiled"],
}
STEPS = {"smollm2": 2, "gpt2-long": 2, "gpt2": 3, "seq2seq": 40, "unet": 20}
THREADS = "deepshard, 1 rank with 2 threads"
LOWER_BOUND = "Lower bound"


def compare(case: Case, peers: list[str], options: argparse.Namespace) -> dict[str, float]:
    """Prints the case's rows. Returns the peers' ratios."""
    steps = options.steps or STEPS.get(case.workload, 5)
    ours = {"deepshard": partial(run_deepshard, case, options.set)}
    if case.stage < 3:
        ours[THREADS] = partial(run_on_threads, case, options.set)
    peaks = {name: run(1, True).peak_mib for name, run in ours.items()}
    runs: dict[str, Callable[[], Result]] = {name: partial(run, steps, False) for name, run in ours.items()}
    dtype = case.dtype if multiplies_bf16() else "fp32"
    names = {peer: PEERS[peer] + ("" if dtype == case.dtype else f", in {dtype}") for peer in peers}
    runs |= {name: partial(run_peer, case, peer, dtype, steps) for peer, name in names.items()}
    if case.stage < 3:
        runs[LOWER_BOUND] = partial(run_lower_bound, case.dtype, *count_work(case))
    results = take_turns(runs, options.rounds)

    medians = {}
    for name, own in results.items():
        ratios = [a.step_seconds / b.step_seconds for a, b in zip(own, results["deepshard"])]
        medians[name] = median(ratios)
        is_first = name == "deepshard"
        cells = [str(case) if is_first else "", name, f"{median(r.step_seconds for r in own):.3f}"]
        cells += ["" if is_first else spread(ratios), "", ""]
        if name != LOWER_BOUND:
            peak = peaks.get(name, median(r.peak_mib for r in own))
            cells[-2:] = f"{peak:.0f}", f"{median(r.first_step_seconds for r in own):.1f}"
        print(f"| {' | '.join(cells)} |", flush=True)
    return {PEERS[peer]: medians[name] for peer, name in names.items()}


def choose_cases(options: argparse.Namespace) -> dict[Case, list[str]]:
    cases = {case: peers for case, peers in SUITE.items() if options.workload in (None, case.workload)}
    changes = {name: getattr(options, name) for name in ("stage", "dtype", "recompute")}
    changes = {name: value for name, value in changes.items() if value is not None}
    if changes:
        cases = {replace(Case(case.workload), **changes): list(PEERS) for case in cases}
    return {
        case: peers if options.peers is None else options.peers
        for case, peers in cases.items()
        if not (case.recompute and case.workload == "seq2seq")  # it has no blocks
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("--workload", choices=MICRO_BATCHES, help="only this one")
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    one = parser.add_argument_group("one case for each workload; by default stage 2, fp32 and no --recompute")
    one.add_argument("--stage", type=int, choices=range(4))
    one.add_argument("--dtype", choices=["fp32", "bf16"])
    one.add_argument("--recompute", action="store_const", const=True, help="activation checkpointing")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--steps", type=int, choices=range(1, 1000), metavar="N", help="timed, in each run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="for deepshard")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the ratios")
    options = parser.parse_args()
    cases = choose_cases(options)
    if not cases:
        parser.error("seq2seq has no blocks to recompute")

    print("| Case | Engine | Seconds per step | Ratio (lowest to highest) | Peak MiB ", end="")
    print("| Seconds until the first step |")
    print("|---|---|---|---|---|---|")
    bars: Bars = {str(case): compare(case, peers, options) for case, peers in cases.items()}
    if options.chart:
        options.chart.write_text(draw(bars))


if __name__ == "__main__":
    main()
