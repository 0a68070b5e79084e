"""Measures a rank's peak memory for one long sample, on one rank and on a sequence group of 4.

The model is a small Llama with full attention, activation checkpointing and 8 tiles.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import ENVIRONMENT, execute, mpirun, train_command

MODEL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2**20,
    "vocab_size": 8192,
}
STEPS = 2  # the optimizer's state is in memory only after the first


def rank_mib(ranks: int, length: int) -> float:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "sequence_parallel_size": ranks,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3},
        "bf16": {"enabled": True},
        "activation_checkpointing": {"cpu_checkpointing": True},
        "deepshard": {"sequence_tiles": 8},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        Path(folder, "text.txt").write_text("a long text " * (length // 4))
        arguments = [f"--model={folder}", f"--data={folder}/text.txt", f"--seq-len={length}"]
        command = mpirun(ranks) + train_command(folder, config, arguments, STEPS)
        return execute(command, ENVIRONMENT, weigh=False).rank_mib


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench context", description=__doc__)
    parser.add_argument("--length", type=int, default=20480, help="the longest sample on one rank")
    length = parser.parse_args().length
    print("| Ranks | Tokens | Peak MiB of a rank | KiB for each token more |\n|---|---|---|---|")
    for ranks in (1, 4):
        before: tuple[int, float] | None = None
        for tenths in (1, 4, 7, 10):
            tokens = ranks * length * tenths // 10
            mib = rank_mib(ranks, tokens)
            slope = f"{(mib - before[1]) * 1024 / (tokens - before[0]):.1f}" if before else ""
            print(f"| {ranks} | {tokens:,} | {mib:.0f} | {slope} |", flush=True)
            before = tokens, mib


if __name__ == "__main__":
    main()
