"""Train a 300M GPT with its parameters, gradients and optimizer state on disk, and measure its memory."""

import argparse
import json
import tempfile
from pathlib import Path

from measure import train

LAYERS, WIDTH, POSITIONS, VOCABULARY = 24, 1024, 128, 256
PARAMETERS = LAYERS * (12 * WIDTH + 13) * WIDTH + (POSITIONS + VOCABULARY + 2) * WIDTH


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench offload", description=__doc__)
    parser.add_argument("--steps", type=int, choices=range(1, 1000), default=3, metavar="N")
    parser.add_argument("--folder", default="/var/tmp", help="on a disk with 6 GiB free")
    options = parser.parse_args()

    disk = {"device": "nvme", "nvme_path": options.folder}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "activation_checkpointing": {},
        "zero_optimization": {"stage": 3, "offload_optimizer": disk, "offload_param": disk},
    }
    shape = {"n_layer": LAYERS, "n_embd": WIDTH, "n_positions": POSITIONS, "vocab_size": VOCABULARY}
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps({"model_type": "gpt2", "n_head": 16} | shape))
        result = train(config, [f"--model={model}"], 2, options.steps)
    state = 16 * PARAMETERS / 2**20
    print("| Model state, MiB | Peak MiB | Ratio | Seconds per step |\n|---|---|---|---|")
    print(f"| {state:.0f} | {result.peak_mib:.0f} | {state / result.peak_mib:.1f} ", end="")
    print(f"| {result.step_seconds:.1f} |")


if __name__ == "__main__":
    main()
