"""An ordinary DeepSpeed script, which learns to tell the arms of a spiral apart."""

import argparse

import deepspeed
import torch
from torch import nn

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

torch.manual_seed(0)
arms, radii = torch.randint(3, (4096,)), torch.rand(4096)
angles = 2.1 * arms + 3 * radii
points = (radii + 0.2).unsqueeze(1) * torch.stack([angles.cos(), angles.sin()], 1)
model = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 3))

engine, _, loader, _ = deepspeed.initialize(
    args=args,
    model=model,
    model_parameters=model.parameters(),
    training_data=torch.utils.data.TensorDataset(points, arms),
)
path, _ = engine.load_checkpoint("my-run")
if path is not None and engine.global_rank == 0:
    print(f"resumed from step {engine.global_steps}")

batches = deepspeed.utils.RepeatingLoader(loader)
while engine.global_steps < args.steps:
    x, y = (tensor.to(engine.device) for tensor in next(batches))
    loss = nn.functional.cross_entropy(engine(x), y)
    engine.backward(loss)
    engine.step()
    if engine.global_steps % 20 == 0 and engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {loss.item():.3f}")
engine.save_checkpoint("my-run")
