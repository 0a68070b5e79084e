"""Fine-tunes a model for one epoch with Transformers' Trainer, and prints one line of JSON.

The data is a folder from `deepshard prepare`. Under `deepshard run`, the DeepSpeed variant uses deepshard.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.distributed as dist
import transformers as hf

from peer_bench import MAX_GRAD_NORM, process_age, take_peak_pss_mib

SAMPLERS = {"packed": "random", "grouped": "group_by_length", "rebalanced": "batch_rebalance"}


def read_examples(folder: Path) -> list[dict[str, list[int]]]:
    tokens, labels, offsets = (np.load(folder / f"{name}.npy") for name in ("tokens", "labels", "offsets"))
    return [
        {"input_ids": tokens[begin:end].tolist(), "labels": labels[begin:end].tolist()}
        for begin, end in zip(offsets, offsets[1:])
    ]


def compile_seconds() -> float:
    return float(torch._dynamo.utils.calculate_time_spent()["total_wall_time"])


class Stopwatch(hf.TrainerCallback):
    """Records each step's time, the part of it that went into compiling, and the process's age at its end."""

    def __init__(self) -> None:
        self.steps: list[tuple[float, float, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter(), compile_seconds()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        start, compiled = self.start
        self.steps.append((time.perf_counter() - start, compile_seconds() - compiled, process_age()))


def engine_arguments(args: argparse.Namespace) -> dict[str, Any]:
    if args.engine == "ddp":
        return {"optim": "adamw_torch_fused", "ddp_find_unused_parameters": False, "ddp_backend": "gloo"}
    zero: dict[str, object] = {"stage": 2}
    if args.engine == "deepspeed":  # its best settings on CPUs, as in peer_bench.py
        zero |= {"reduce_scatter": False, "reduce_bucket_size": 25 * 2**20 // 4}
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "zero_optimization": zero,
    }
    return {"deepspeed": config}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["deepspeed", "deepshard", "ddp"], required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], required=True)
    parser.add_argument("--layout", choices=SAMPLERS, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--lora-rank", type=int, default=0)
    args = parser.parse_args()

    # DDP needs fp32 for the weights that it trains, and autocasts them.
    is_narrow = args.dtype == "bf16" and (args.engine != "ddp" or args.lora_rank > 0)
    dtype = torch.bfloat16 if is_narrow else torch.float32
    model: Any = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    model.config.use_cache = False
    if args.lora_rank > 0:
        sizes = {"r": args.lora_rank, "lora_alpha": 2 * args.lora_rank}
        lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **sizes)
        model = peft.get_peft_model(model, lora)
    if args.engine == "ddp":
        model.compile(dynamic=True)
    padding = hf.DataCollatorForSeq2Seq(hf.AutoTokenizer.from_pretrained(args.model))
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder, use_cpu=True, bf16=args.dtype == "bf16", num_train_epochs=1, save_strategy="no",
            per_device_train_batch_size=args.micro_batch, train_sampling_strategy=SAMPLERS[args.layout],
            learning_rate=args.lr, max_grad_norm=MAX_GRAD_NORM, disable_tqdm=True, **engine_arguments(args),
        )
        collator = hf.DataCollatorWithFlattening() if args.layout == "packed" else padding
        trainer = hf.Trainer(model, settings, collator, read_examples(args.data), callbacks=[stopwatch])
        loss = trainer.train().training_loss

    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (stopwatch.steps, take_peak_pss_mib()))
    steps = np.array([own for own, _ in ranks]).max(0)  # each waits for the slowest rank
    if dist.get_rank() == 0:
        report = {
            "peer": args.engine, "epoch_s": (steps[:, 0] - steps[:, 1]).sum(), "first_step_s": steps[0, 2],
            "peak_pss_mib": sum(peak for _, peak in ranks), "loss": loss,
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
