import copy
import functools

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler
from twins import STAGES, Twins, config_for, mlp, regression, sgd, start, train, whole_state

import deepshard
from deepshard.ops.adam import DeepSpeedCPUAdam, FusedAdam

every_stage = pytest.mark.parametrize("stage", STAGES)


class SignSGD(optim.SGD):
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.data -= group["lr"] * param.grad.sign()


class Counting(optim.SGD):
    """It keeps state in its groups and in its attributes."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.history = []

    def step(self):
        self.history.append(1)
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 2
            for param in group["params"]:
                if param.grad is not None:
                    param.data -= group["lr"] * param.grad * len(self.history) / (1 + group["k"])


def in_two_groups(kind, **second):
    def make(model):
        matrices, vectors = ([param for param in model.parameters() if param.dim() == dim] for dim in (2, 1))
        return kind(
            [{"params": matrices, "weight_decay": 0.2}, {"params": vectors, "lr": 0.02, **second}], lr=0.005
        )

    return make


FUSED = {
    "Adam": in_two_groups(optim.Adam, betas=(0.5, 0.9), eps=1e-3),
    "AdamW": in_two_groups(optim.AdamW, weight_decay=0.0),
    "SGD": in_two_groups(optim.SGD, momentum=0.8, nesterov=True),
    "damped SGD": in_two_groups(functools.partial(optim.SGD, dampening=0.3), momentum=0.8),
    "Adagrad": in_two_groups(functools.partial(optim.Adagrad, initial_accumulator_value=0.1), lr_decay=0.1),
    "FusedAdam": in_two_groups(FusedAdam),
    "DeepSpeedCPUAdam": in_two_groups(functools.partial(DeepSpeedCPUAdam, adamw_mode=False)),
}
OTHERS = {
    "amsgrad": in_two_groups(optim.AdamW, amsgrad=True),
    "maximizing Adagrad": in_two_groups(
        functools.partial(optim.Adagrad, initial_accumulator_value=0.1, maximize=True)
    ),
    "RMSprop": in_two_groups(optim.RMSprop, momentum=0.5, centered=True),
    "NAdam": in_two_groups(optim.NAdam),
    "with counters": in_two_groups(Counting),
    "a subclass": in_two_groups(SignSGD),
}


@every_stage
@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
def test_an_optimizer_with_groups_and_a_warm_up_equals_plain_training(name, stage):
    warm_up = functools.partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 3)
    twins = Twins(
        mlp(),
        config_for(stage, 2, gradient_clipping=0.5),
        optimizer=(FUSED | OTHERS)[name],
        scheduler=warm_up,
    )
    twins.train(4)
    assert twins.engine.get_lr() == twins.scheduler.get_last_lr()
    assert (twins.engine._optimizer.factory is None) == (name in FUSED)


@pytest.mark.parametrize("name", ["AdamW", "amsgrad"])
def test_a_scheduler_may_cycle_the_betas(name):
    cycle = functools.partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=8)
    Twins(mlp(), config_for(2), optimizer=(FUSED | OTHERS)[name], scheduler=cycle).train(6)


@pytest.mark.parametrize("name", ["AdamW", "RMSprop"])
def test_verify_covers_the_callers_groups(name):
    model = mlp()
    engine = start(model, config_for(2), (FUSED | OTHERS)[name](model))
    for _ in range(2):
        engine.verify(regression, engine)
        engine.step()
    assert engine.global_steps == 2


def test_an_optimizer_that_needs_whole_matrices_works_only_at_stage_0():
    def adafactor(model):
        return optim.Adafactor(model.parameters())

    Twins(mlp(), config_for(0), optimizer=adafactor).train()
    with pytest.raises(deepshard.Error, match="cannot be sharded"):
        Twins(mlp(), config_for(1), optimizer=adafactor)


@every_stage
def test_parameters_outside_the_optimizer_stay_until_a_group_is_added(stage):
    twins = Twins(
        mlp(), config_for(stage, gradient_clipping=0.1), optimizer=lambda net: sgd(net[2:].parameters())
    )
    twins.train(2)
    for optimizer, model in ((twins.optimizer, twins.plain), (twins.engine.optimizer, twins.engine.module)):
        optimizer.add_param_group({"params": list(model[0].parameters()), "lr": 0.01})
    twins.train(2)


class PlainMuon(optim.Optimizer):
    """Newton-Schulz changes only the singular values, so it is applied to those."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            momentum = (
                self.state[param].setdefault("momentum", torch.zeros_like(param)).lerp_(param.grad, 0.05)
            )
            left, values, right = torch.linalg.svd(param.grad.lerp(momentum, 0.95), full_matrices=False)
            values /= values.norm() + 1e-7
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            param -= 0.02 * max(1, len(param) / param.size(1)) ** 0.5 * (left * values) @ right


@pytest.mark.parametrize("stage", [0, 3])
def test_muon_updates_the_matrices_and_adamw_the_rest(stage):
    model, plain = mlp(), mlp()
    config = config_for(stage, optimizer={"type": "Muon", "params": {"adam_lr": 0.003, "eps": 1e-4}})
    engine = start(model, config, None)
    assert [(group["use_muon"], group["lr"]) for group in engine.optimizer.param_groups] == [
        (True, 0.02),
        (False, 0.003),
    ]
    others = [param for param in plain.parameters() if param.dim() == 1]
    optimizers = [
        PlainMuon([param for param in plain.parameters() if param.dim() == 2]),
        optim.AdamW(others, 0.003, (0.9, 0.95), 1e-4, 0),
    ]
    for step in range(3):
        x = torch.randn(40, 6, generator=torch.Generator().manual_seed(step))
        engine.backward(engine(x).sub(x[:, :3]).square().mean())
        engine.step()
        plain.zero_grad()
        plain(x).sub(x[:, :3]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(whole_state(model), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


def test_the_configs_optimizer_takes_groups_and_its_scheduler_keeps_their_ratio():
    scheduler = {
        "type": "WarmupLR",
        "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4, "warmup_type": "linear"},
    }
    config = config_for(
        2, optimizer={"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.3}}, scheduler=scheduler
    )
    model = mlp()
    plain = copy.deepcopy(model)

    def groups(net):
        return [
            {"params": net[0].parameters()},
            {"params": net[2:].parameters(), "lr": 0.02, "weight_decay": 0.0},
        ]

    engine, _, _, returned = deepshard.initialize(model=model, model_parameters=groups(model), config=config)
    other = start(plain, config_for(0), optim.AdamW(groups(plain), lr=0.01, weight_decay=0.3))
    for factor in (0, 0, 0.25, 0.5, 0.75, 1, 1):
        assert returned.get_last_lr() == pytest.approx([0.01 * factor, 0.02 * factor])
        for group, lr in zip(other.optimizer.param_groups, engine.get_lr()):
            group["lr"] = lr
        train(engine, 1)
        train(other, 1)
        returned.step()
    torch.testing.assert_close(whole_state(model), whole_state(plain))


def test_calls_that_would_silently_do_nothing_are_errors():
    engine = start(mlp(), config_for(1))
    with pytest.raises(deepshard.Error, match="call engine.step"):
        engine.optimizer.step()
    with pytest.raises(deepshard.Error, match="call engine.save_checkpoint"):
        engine.optimizer.state_dict()
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    regression(model).backward()
    optimizer.step()
    with pytest.raises(deepshard.Error, match="has taken steps"):
        start(model, config_for(1), optimizer)
    train(engine, 1)
    with pytest.raises(deepshard.Error, match="safe_get_full_optimizer_state"):
        engine.optimizer.state[engine.module[0].weight]
    with pytest.raises(deepshard.Error, match="has taken steps"):
        start(engine.module, config_for(1), engine.optimizer)


@pytest.mark.parametrize("holder", [lambda inner: inner, lambda inner: [inner]])
def test_an_optimizer_that_steps_another_is_refused(holder):
    class Wrapper(optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.inner = holder(inner := sgd(params))
            self.run = inner.step

        def step(self):
            self.run()

    with pytest.raises(NotImplementedError, match="Wrapper"):
        start(mlp(), config_for(0), Wrapper)
