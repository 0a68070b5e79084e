"""Times a step of a small Mixtral in bf16 on 2 ranks, against Transformers under DeepSpeed.

One trial of each of a contestant's setups finds its best.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from contestants import PEER_ENVIRONMENT, TORCHRUN, Case, multiplies_bf16
from measure import HERE, Result, execute, race, take_turns, train

STEPS = 4
DIVIDED = {"enabled": True, "autoep_size": 2}
Setups = dict[str, Callable[[], Result]]


def run_command(tokens: Path, extra: dict[str, object], weigh: bool) -> Result:
    config = Case("gpt2", dtype="bf16").config() | {"train_micro_batch_size_per_gpu": 2} | extra
    return train(config, [f"--model={HERE / 'mixtral'}", f"--data={tokens}"], 2, STEPS, weigh)


def run_script(peer: str, experts: str, stage: int, dtype: str, extra: dict[str, object]) -> Result:
    python = sys.executable if peer == "deepshard" else os.environ["PEER_PYTHON"]
    command = [python, *TORCHRUN[1:], str(HERE / "peers/peer_bench.py"), f"--peer={peer}", f"--steps={STEPS}"]
    command += [f"--workload=hf-mixtral-{experts}", f"--stage={stage}", f"--dtype={dtype}"]
    output = execute([*command, f"--config={json.dumps(extra)}"], PEER_ENVIRONMENT, weigh=False).output
    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"peer"')))
    return Result(report["step_s"], report["peak_pss_mib"])


def setups_of_deepspeed() -> Setups:
    dtype = "bf16" if multiplies_bf16() else "fp32"
    divided = DIVIDED | {"preset_model": "mixtral", "moe_layer_pattern": r"model\.model\.layers\.\d+\.mlp"}
    parallel: dict[str, object] = {"expert_parallel": divided}
    setups: Setups = {}
    for stage in (1, 2):
        name = f"DeepSpeed, {dtype}, stage {stage}"
        for experts in ("eager", "grouped"):
            setups[f"{name}, {experts} experts"] = partial(run_script, "deepspeed", experts, stage, dtype, {})
        setups[f"{name}, divided experts"] = partial(
            run_script,
            "deepspeed",
            "grouped",
            stage,
            dtype,
            parallel | {"zero_optimization": {"stage": stage}},
        )
    return setups


def best_of(setups: Setups) -> Setups:
    trials = take_turns(setups, 1)
    name = min(trials, key=lambda setup: trials[setup][0].step_seconds)
    return {name: setups[name]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench experts", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")  # random, as the peer's are
        np.save(tokens, np.random.default_rng(0).integers(8192, size=20000, dtype=np.int32))
        divided: dict[str, object] = {"expert_parallel": DIVIDED}
        ours: Setups = {
            "deepshard train, divided experts": partial(run_command, tokens, divided, True),
            "deepshard train": partial(run_command, tokens, {}, True),
            "deepshard from Python, divided experts": partial(
                run_script, "deepshard", "grouped", 2, "bf16", divided
            ),
        }
        race("Mixtral", ours | best_of(setups_of_deepspeed()), options.rounds)


if __name__ == "__main__":
    main()
