"""Trains a model on the engine and a copy of it in plain PyTorch, and compares the two."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import deepshard

STAGES = [0, 1, 2, 3]


def config_for(stage=0, accumulation=1, zero=None, **others):
    """Stage 3 shards every parameter, and the small buckets make several of everything."""
    sizes = {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000, **sizes, **(zero or {})},
        **others,
        "deepshard": {"timeout_seconds": 60, **others.get("deepshard", {})},
    }


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 17), nn.Tanh(), nn.Linear(17, 9), nn.LayerNorm(9), nn.Linear(9, 3))


def regression(model):
    return nn.functional.mse_loss(model(torch.randn(2, 6)).float(), torch.randn(2, 3))


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01)


def seed_micro_batch(step, micro, rank=None):
    torch.manual_seed(1000 * step + 10 * micro + (dist.get_rank() if rank is None else rank))


def whole_state(model):
    with deepshard.zero.GatheredParameters(model.parameters()):
        return {name: value.clone() for name, value in model.state_dict().items()}


def start(model, config, optimizer=sgd, **arguments):
    return deepshard.initialize(model=model, config=config, optimizer=optimizer, **arguments)[0]


def train(engine, steps, loss_of=regression):
    losses = []
    for step in range(engine.global_steps, engine.global_steps + steps):
        for micro in range(engine.gradient_accumulation_steps()):
            seed_micro_batch(step, micro)
            losses.append(engine.backward(loss_of(engine)).item())
            engine.step()
    return losses


class Twins:
    """`optimizer` makes one from a model, and `scheduler` makes one from an optimizer."""

    def __init__(self, model, config, loss_of=regression, optimizer=None, scheduler=None, plain=None):
        optimizer = optimizer or (
            lambda net: sgd([param for param in net.parameters() if param.requires_grad])
        )
        self.plain = plain or copy.deepcopy(model)
        self.optimizer = optimizer(self.plain)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.loss_of = loss_of
        self.engine = start(model, config, optimizer(model), lr_scheduler=scheduler)
        self.steps = 0

    def plain_gradients(self, micro_batches):
        """Returns this rank's losses. Each rank's buffers see its own samples, and are then averaged."""
        ranks = dist.get_world_size()
        before = {name: buffer.clone() for name, buffer in self.plain.named_buffers()}
        losses, after = [], []
        for rank in range(ranks):
            for name, buffer in self.plain.named_buffers():
                buffer.data = before[name].clone()
            for micro in range(micro_batches):
                seed_micro_batch(self.steps, micro, rank)
                loss = self.loss_of(self.plain)
                (loss / (ranks * micro_batches)).backward()
                losses += [loss.item()] * (rank == dist.get_rank())
            after.append({name: buffer.clone() for name, buffer in self.plain.named_buffers()})
        for name, buffer in self.plain.named_buffers():
            if buffer.is_floating_point():
                buffer.data = torch.stack([buffers[name] for buffers in after]).mean(0)
        return losses

    def plain_update(self):
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        norm = nn.utils.clip_grad_norm_(params, self.engine.gradient_clipping() or torch.inf)
        self.optimizer.step()
        self.plain.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        self.steps += 1
        return norm.item()

    def train(self, steps=3, backward=None):
        for _ in range(steps):
            for micro, expected in enumerate(self.plain_gradients(self.engine.gradient_accumulation_steps())):
                seed_micro_batch(self.steps, micro)
                loss = self.loss_of(self.engine)
                torch.testing.assert_close(loss.item(), expected, rtol=2e-5, atol=2e-6)
                (backward or self.engine.backward)(loss)
                self.engine.step()
            torch.testing.assert_close(
                self.engine.get_global_grad_norm(), self.plain_update(), rtol=1e-4, atol=0
            )
        self.compare()
        return self

    def compare(self):
        torch.testing.assert_close(
            whole_state(self.engine.module), dict(self.plain.state_dict()), rtol=1e-4, atol=1e-5
        )
