"""`continue_run.py CONFIG FROM TO STEPS` trains the reference GPT-2 as `deepshard train` does."""

import json
import sys
from pathlib import Path

import torch

import deepshard

REFERENCE = Path(__file__).parents[3] / "reference"
sys.modules["deepspeed"], sys.modules["deepspeed.accelerator"] = deepshard, deepshard.accelerator
sys.path.append(str(REFERENCE))
record = __import__("record")

config, source, target, steps = sys.argv[1:]
engine, *_ = deepshard.initialize(model=record.Gpt2(record.MODEL_CONFIG), config=config)
engine.load_checkpoint(source)
shape = (
    -1,
    engine.gradient_accumulation_steps(),
    engine.world_size,
    engine.train_micro_batch_size_per_gpu(),
    33,
)
samples = torch.tensor(list((REFERENCE / "text.txt").read_bytes())).unfold(0, 33, 32)
batches = samples[: int(steps) * engine.train_batch_size()].reshape(shape)[
    engine.global_steps :, :, engine.global_rank
]
norms = []
for micro_batches in batches:
    for batch in micro_batches:
        engine.backward(engine(batch[:, :-1], batch[:, 1:]))
        engine.step()
    norms.append(engine.get_global_grad_norm())
engine.save_checkpoint(target)
engine.save_16bit_model(target, "weights.safetensors")
if engine.global_rank == 0:
    Path(target, "norms.json").write_text(json.dumps(norms))
