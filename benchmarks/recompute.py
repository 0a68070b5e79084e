"""Measure activation checkpointing's time and memory on a 24-layer GPT that is heavy on activations."""

import argparse
import tempfile
from functools import partial

from measure import race, train, write_gpt


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench recompute", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument("--steps", type=int, choices=range(1, 1000), default=2, metavar="N")
    parser.add_argument("--micro-batch", type=int, choices=range(1, 65), default=32, metavar="N")
    parser.add_argument("--spill", default="/var/tmp", metavar="FOLDER", help="on a disk")
    options = parser.parse_args()

    recompute: dict[str, object] = {"activation_checkpointing": {}}
    on_disk: dict[str, object] = {"deepshard": {"activation_offload_path": options.spill}}
    variants: dict[str, dict[str, object]] = {
        "None": {},
        "Selective": recompute | {"deepshard": {"selective_recompute": True}},
        "Full": recompute,
        "Full, with the inputs on disk": recompute | on_disk,
    }
    base = {"train_micro_batch_size_per_gpu": options.micro_batch, "optimizer": {"type": "AdamW"}}
    with tempfile.TemporaryDirectory() as model:
        run = partial(train, arguments=[write_gpt(model, 24, 128, 256)], ranks=1, steps=options.steps)
        contestants = {name: partial(run, base | extra) for name, extra in variants.items()}
        race("Activation checkpointing", contestants, options.rounds)


if __name__ == "__main__":
    main()
