import copy
import functools
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint
from twins import STAGES, Twins, config_for, regression, start, train

from deepshard.checkpointing import checkpoint

RUNNERS = {
    "ours": checkpoint,
    "reentrant": functools.partial(torch_checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(torch_checkpoint, use_reentrant=False),
}


def directly(block, x):
    return block(x)


class Tower(nn.Module):
    """`plan()` returns the pairs of a runner and a block's index for one pass."""

    def __init__(self, plan):
        super().__init__()
        torch.manual_seed(0)
        self.plan = plan
        self.first, self.last = nn.Linear(6, 16), nn.Linear(16, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 16)) for _ in range(3)
        )

    def forward(self, x):
        x = self.first(x)
        for run, index in self.plan():
            x = run(self.blocks[index], x)
        return self.last(x)


def tower(run):
    return Tower(lambda: [(run, index) for index in range(3)])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("seed", range(3))
def test_any_mixture_of_checkpoints_that_differs_by_rank_and_pass_equals_plain_training(stage, seed):
    def plan():
        draw = random.Random(seed + torch.randint(1000, ()).item())
        return [
            (draw.choice([directly, *RUNNERS.values()]), draw.randrange(3)) for _ in range(draw.randint(1, 5))
        ]

    plain = Tower(lambda: [(directly, index) for _, index in plan()])
    Twins(Tower(plan), config_for(stage, 2, {"reduce_bucket_size": 300}), plain=plain).train(5)


@pytest.mark.parametrize("inner", RUNNERS)
@pytest.mark.parametrize("outer", RUNNERS)
def test_checkpoints_nest(outer, inner):
    def nested(block, x):
        return RUNNERS[outer](lambda y: block(RUNNERS[inner](block, y.tanh())), x)

    Twins(tower(nested), config_for(3), plain=tower(lambda block, x: block(block(x.tanh())))).train()


@pytest.mark.parametrize(
    "options",
    [
        {"partition_activations": True},
        {"partition_activations": True, "contiguous_memory_optimization": True, "number_checkpoints": 3},
        {"cpu_checkpointing": True},
        {"synchronize_checkpoint_boundary": True, "profile": True},
    ],
)
def test_the_configs_options_change_no_result(options, shared_folder):
    ours = {"activation_offload_path": shared_folder} if "cpu_checkpointing" in options else {}
    Twins(
        tower(checkpoint),
        config_for(2, 2, activation_checkpointing=options, deepshard=ours),
        plain=tower(directly),
    ).train()


def test_a_region_frees_its_activations_and_skips_its_last_matmul():
    storages, calls = [], []
    model = tower(checkpoint)
    model.blocks[0][2].register_forward_hook(
        lambda _, __, y: storages.append(weakref.ref(y.untyped_storage()))
    )
    model.blocks[0][3].register_forward_hook(lambda *_: calls.append(1))
    engine = start(model, config_for(2))
    loss = regression(engine)
    assert storages[0]() is None
    engine.backward(loss)
    assert (len(storages), len(calls)) == (2, 1)


@pytest.mark.parametrize("name", RUNNERS)
def test_a_recomputation_multiplies_in_fp8_too(name):
    config = config_for(2, deepshard={"fp8": {"enabled": True}})
    losses = [train(start(tower(run), config), 4) for run in (RUNNERS[name], directly)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert losses[0] != pytest.approx(train(start(tower(directly), config_for(2)), 4), rel=1e-4)


class Unusual(Exception):
    pass


@pytest.mark.parametrize("name", RUNNERS)
@pytest.mark.parametrize("error", [Unusual(3, "three"), KeyboardInterrupt()])
def test_an_exception_crosses_a_recomputation_intact(name, error):
    calls = []

    def fragile(block, x):
        calls.append(1)
        if len(calls) > 1:
            raise error
        return block(x)

    engine = start(
        Tower(lambda: [(lambda block, x: RUNNERS[name](functools.partial(fragile, block), x), 0)]),
        config_for(3),
    )
    loss = regression(engine)
    dist.barrier()
    with pytest.raises(type(error)) as raised:
        engine.backward(loss)
    assert raised.value is error
    assert "fragile" in [entry.name for entry in raised.traceback]


def test_a_recomputation_has_the_modes_of_its_forward_pass():
    twins = Twins(tower(checkpoint), config_for(1), plain=tower(directly))
    twins.train(
        backward=lambda loss: (twins.engine.eval(), twins.engine.backward(loss), twins.engine.train())
    )


def test_a_recomputation_that_takes_another_path_is_an_error():
    factors = iter([2, 3])
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="differs from the forward pass"):
        checkpoint(lambda y: (y * next(factors)).sin(), x).sum().backward()


def test_pythons_numbers_stay_numbers_in_a_recomputation():
    def function(x):
        return (x.sum() / 3.3).sin() * (x / 7).cos() * torch.tensor([1.0, 2.0, 3.0]) + (x > 0.5) * 2

    x = torch.rand(3, requires_grad=True)
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in (checkpoint(function, x), function(x))]
    assert torch.equal(*gradients)


def test_arguments_may_be_nested_and_named_outside_an_engine():
    def function(parts, *, scale):
        return {"sum": parts["pair"].pop().sin() * parts["pair"].pop().cos() * scale}

    inputs = [torch.randn(3, requires_grad=True) for _ in range(2)]
    copies = copy.deepcopy(inputs)
    checkpoint(function, {"pair": list(inputs)}, scale=2)["sum"].sum().backward()
    function({"pair": list(copies)}, scale=2)["sum"].sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], [x.grad for x in copies], rtol=0, atol=0)
