"""An ordinary Trainer script. `trainer.py OUTPUT NAME...` trains once with each named config.

../trainer_losses.json holds what it wrote to OUTPUT/losses.json under DeepSpeed 0.19.6, on 2 ranks of
torchrun. At stage 3 on CPUs, DeepSpeed also needed a call of `deepspeed.init_distributed()` before
`from_pretrained`. ../saved_by_deepspeed/trainer is the checkpoint-3 of stage-2, from DeepSpeed 0.20.4.
"""

import json
import os
import sys
from pathlib import Path

import torch
import transformers as hf

MODEL = Path(__file__).parents[3] / "pretrained/families/llama"
AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
}
OWN_OPTIMIZER = {
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto", "torch_adam": True},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
        ),
    },
}
STAGE_2 = {"stage": 2, "reduce_bucket_size": "auto"}
STAGE_3 = {
    "stage": 3,
    "reduce_bucket_size": "auto",
    "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto",
    "stage3_gather_16bit_weights_on_model_save": True,
}
CONFIGS = {
    "stage-2": AUTO | {"zero_optimization": STAGE_2},
    "stage-2-own-optimizer": AUTO | OWN_OPTIMIZER | {"zero_optimization": STAGE_2},
    "stage-3": AUTO | {"zero_optimization": STAGE_3},
    "stage-3-own-optimizer": AUTO | OWN_OPTIMIZER | {"zero_optimization": STAGE_3},
}


def examples(count):
    """Each has another number of labelled tokens. An epoch's last window has only one micro-batch."""
    generator = torch.Generator().manual_seed(count)
    for index in range(count):
        tokens = torch.randint(16, (12,), generator=generator)
        yield {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(12) < index % 7, -100)}


def train(output, config_file, resume_from=None):
    arguments = hf.TrainingArguments(
        output,
        deepspeed=str(config_file),
        use_cpu="--without-use-cpu" not in sys.argv,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=3e-3,
        weight_decay=0.1,
        warmup_steps=2,
        logging_steps=1,
        save_steps=3,
        gradient_checkpointing=True,
        disable_tqdm=True,
        report_to=[],
    )
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trainer = hf.Trainer(model, arguments, train_dataset=list(examples(28)), eval_dataset=list(examples(8)))
    trainer.train(resume_from)
    trainer.save_model(output / "model")
    return [row["loss"] for row in trainer.state.log_history if "loss" in row] + [
        trainer.evaluate()["eval_loss"]
    ]


def main():
    output = Path(sys.argv[1])
    losses = {}
    for name in (word for word in sys.argv[2:] if word in CONFIGS):
        config_file = output / f"ds_config-{name}-{os.getpid()}.json"
        config_file.write_text(json.dumps(CONFIGS[name]))
        start = output / "checkpoint-3" if "--from-checkpoint-3" in sys.argv else None
        losses[name] = train(output / name, config_file, start)
        if "--resume" in sys.argv:
            losses[f"{name}, resumed"] = train(
                output / f"{name}-resumed", config_file, output / name / "checkpoint-3"
            )
    if torch.distributed.get_rank() == 0:
        (output / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")


main()
