"""Times one epoch of SmolLM2-135M on conversations of mixed lengths, on 2 ranks of one thread.

deepshard trains in bf16, from the command and from Python. The peers are Transformers' Trainer with
DeepSpeed, and with DDP and torch.compile. One trial of each layout of the batches finds a contestant's best.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from contestants import PEER_ENVIRONMENT, TORCHRUN, Case, best_rates, multiplies_bf16
from huggingface_hub import snapshot_download
from measure import (
    ENVIRONMENT,
    HERE,
    Result,
    execute,
    mpirun,
    read_seconds,
    spread,
    take_turns,
    train_command,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS, MICRO_BATCH, LORA_RANK, LR = 2, 4, 16, 5e-5
LAYOUTS = ["packed", "grouped", "rebalanced"]
COMMAND, LIMIT = "deepshard train", "Limit"
SCRIPTS = {
    "deepshard": "Trainer with deepshard",
    "deepspeed": "Trainer with DeepSpeed",
    "ddp": "Trainer with DDP and torch.compile",
}


def write_conversations(file: Path, count: int) -> None:
    """Each has one to three rounds. The turns are excerpts of a text, with log-normal lengths."""
    words = (HERE.parent / "tests/reference/text.txt").read_text().split()
    draw = random.Random(0)

    def turn(role: str, typical_words: int) -> dict[str, str]:
        length = 1 + int(typical_words * min(draw.lognormvariate(0, 0.8), 4))
        start = draw.randrange(len(words) - length)
        return {"role": role, "content": " ".join(words[start : start + length])}

    with file.open("w") as lines:
        for _ in range(count):
            rounds = [(turn("user", 22), turn("assistant", 60)) for _ in range(draw.choice([1, 1, 2, 3]))]
            print(json.dumps({"messages": [message for pair in rounds for message in pair]}), file=lines)


@dataclass(frozen=True)
class Job:
    model: str
    data: Path
    lora_rank: int

    def lengths(self) -> list[int]:
        return [int(length) for length in np.diff(np.load(self.data / "offsets.npy"))]

    def trained_tokens(self) -> int:
        return int((np.load(self.data / "labels.npy") != -100).sum())

    def flops(self) -> float:
        """Counts the matmuls that the job needs: no padding, and the head on trained tokens only."""
        c = json.loads(Path(self.model, "config.json").read_text())
        width, inner = c["hidden_size"], c["intermediate_size"]
        keys = width // c["num_attention_heads"] * c["num_key_value_heads"]
        linears = [(width, width)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
        passes = 2 if self.lora_rank else 3
        per_token = sum(passes * a * b + 3 * self.lora_rank * (a + b) for a, b in linears)
        layer = sum(length * per_token + 3 * width * length**2 for length in self.lengths())
        head = passes * self.trained_tokens() * width * c["vocab_size"]
        return float(2 * (c["num_hidden_layers"] * layer + head))

    def run_command(self, weigh: bool = False) -> Result:
        arguments = [f"--model={self.model}", f"--data={self.data}", f"--lr={LR}"]
        arguments += [f"--lora-rank={self.lora_rank}"] * (self.lora_rank > 0)
        config = Case("gpt2", dtype="bf16").config() | {"train_micro_batch_size_per_gpu": MICRO_BATCH}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": LR}}
        steps = -(-len(self.lengths()) // (RANKS * MICRO_BATCH))
        with tempfile.TemporaryDirectory() as folder:
            start = time.time()
            job = execute(mpirun(RANKS) + train_command(folder, config, arguments, steps), ENVIRONMENT, weigh)
            seconds = read_seconds(folder)
            first = Path(folder, "metrics.jsonl").stat().st_mtime - start - sum(seconds[1:])
        return Result(sum(seconds), job.peak_mib, first)

    def run_script(self, engine: str, dtype: str, layout: str) -> Result:
        launcher = [os.environ["PEER_PYTHON"], *TORCHRUN[1:]]
        if engine == "deepshard":
            launcher = [sys.executable, "-m", "deepshard_cli", "run", f"--ranks={RANKS}"]
        command = [*launcher, str(HERE / "peers/peer_fine_tune.py"), f"--engine={engine}", f"--dtype={dtype}"]
        command += [f"--model={self.model}", f"--data={self.data}", f"--layout={layout}", f"--lr={LR}"]
        command += [f"--micro-batch={MICRO_BATCH}", f"--lora-rank={self.lora_rank}"]
        output = execute(command, PEER_ENVIRONMENT, weigh=False).output
        report = json.loads(next(line for line in output.splitlines() if line.startswith('{"peer"')))
        return Result(report["epoch_s"], report["peak_pss_mib"], report["first_step_s"])


def best_layout(job: Job, engine: str, dtype: str) -> str:
    trials = take_turns({layout: partial(job.run_script, engine, dtype, layout) for layout in LAYOUTS}, 1)
    return min(trials, key=lambda layout: trials[layout][0].step_seconds)


def compare(name: str, job: Job, scripts: dict[str, tuple[str, str]], rounds: int) -> None:
    """`scripts` has the dtype and the layout of each engine."""
    runs: dict[str, Callable[[], Result]] = {COMMAND: job.run_command}
    for engine, (dtype, layout) in scripts.items():
        runs[f"{SCRIPTS[engine]}, {dtype}, {layout}"] = partial(job.run_script, engine, dtype, layout)
    runs[LIMIT] = lambda: Result(job.flops() / RANKS / best_rates()["bf16_flops"], 0)
    command_mib = job.run_command(weigh=True).peak_mib
    results = take_turns(runs, rounds)
    for contestant, own in results.items():
        ratios = [a.step_seconds / b.step_seconds for a, b in zip(own, results[COMMAND])]
        cells = [name if contestant == COMMAND else "", contestant]
        cells += [f"{job.trained_tokens() / median(r.step_seconds for r in own):.0f}"]
        cells += ["" if contestant == COMMAND else spread(ratios), "", ""]
        if contestant != LIMIT:
            peak = command_mib if contestant == COMMAND else median(r.peak_mib for r in own)
            cells[-2:] = f"{peak:.0f}", f"{median(r.first_step_seconds for r in own):.0f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench fine-tune", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=["full", "lora"], default=["full", "lora"])
    parser.add_argument("--engines", nargs="*", choices=SCRIPTS, default=list(SCRIPTS))
    for engine in SCRIPTS:
        parser.add_argument(f"--{engine}-layout", choices=LAYOUTS, help="skips the trials")
    parser.add_argument("--conversations", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer-dtype",
        choices=["fp32", "bf16"],
        default="bf16" if multiplies_bf16() else "fp32",
        help="by default bf16 if the processor has instructions for it, since PyTorch is very slow without",
    )
    options = parser.parse_args()
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        text, data = Path(folder, "conversations.jsonl"), Path(folder, "tokens")
        write_conversations(text, options.conversations)
        execute(
            ["deepshard", "prepare", f"--model={model}", f"--data={text}", f"--output={data}"], ENVIRONMENT
        )
        jobs = {name: Job(model, data, LORA_RANK if name == "lora" else 0) for name in options.jobs}
        first = jobs[options.jobs[0]]
        lengths = first.lengths()
        print(f"{len(lengths)} conversations of {min(lengths)} to {max(lengths)} tokens; ", end="")
        print(f"{first.trained_tokens()} of their {sum(lengths)} tokens are trained.\n")
        dtypes = {
            engine: "bf16" if engine == "deepshard" else options.peer_dtype for engine in options.engines
        }
        scripts = {
            engine: (dtype, vars(options)[f"{engine}_layout"] or best_layout(first, engine, dtype))
            for engine, dtype in dtypes.items()
        }
        print("| Job | Engine | Trained tokens per second | Time, as a multiple (lowest to highest) ", end="")
        print("| Peak MiB | Seconds until the first step ends |\n|---|---|---|---|---|---|")
        for name, job in jobs.items():
            compare(name, job, scripts, options.rounds)


if __name__ == "__main__":
    main()
