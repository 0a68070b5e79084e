import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from twins import config_for, sgd

import deepshard
from deepshard.pipe import LayerSpec, PipelineModule, TiedLayerSpec


class Masked(nn.Linear):
    def forward(self, inputs):
        x, mask, nothing = inputs
        assert nothing is None
        return super().forward(x).tanh() * mask, mask, None


def specs():
    return [
        TiedLayerSpec("table", nn.Embedding, 11, 8),
        lambda x: (x, x > -0.5, None),
        *(LayerSpec(Masked, 8, 8) for _ in range(4)),
        lambda inputs: inputs[:1],
        lambda inputs: inputs[0],
        TiedLayerSpec("table", nn.Embedding, 11, 8, forward_fn=lambda table, x: x @ table.weight.T),
    ]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"table": nn.Embedding(11, 8)})
        for index in range(2, 6):
            self.add_module(str(index), Masked(8, 8))

    def forward(self, words):
        x = self.tied_modules.table(words)
        inputs = (x, x > -0.5, None)
        for index in range(2, 6):
            inputs = self.get_submodule(str(index))(inputs)
        return inputs[0] @ self.tied_modules.table.weight.T


def loss_fn(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def batches(replica):
    generator = torch.Generator().manual_seed(replica)
    while True:
        yield torch.randint(11, (2, 2, 5), generator=generator).unbind()


def start(stages, stage=1, layers=None, **options):
    torch.manual_seed(0)
    model = PipelineModule(layers or specs(), stages, loss_fn=loss_fn, **options)
    config = config_for(stage, 3, gradient_clipping=0.5)
    return deepshard.initialize(model=model, optimizer=sgd(model.parameters()), config=config)[0]


@pytest.mark.parametrize("interval", [0, 2])
@pytest.mark.parametrize(
    ("is_deep", "method"), [(False, "uniform"), (True, "parameters"), (True, "type:masked")]
)
def test_a_pipeline_equals_plain_training(is_deep, method, interval):
    engine = start(
        dist.get_world_size() if is_deep else 1,
        partition_method=method,
        activation_checkpoint_interval=interval,
    )
    torch.manual_seed(0)
    plain = Plain()
    optimizer = sgd(plain.parameters())
    ours = batches(engine.grid.get_data_parallel_rank())
    theirs = [batches(replica) for replica in range(engine.dp_world_size)]

    def plain_loss():
        return torch.stack(
            [loss_fn(plain(x), y) for each in theirs for x, y in itertools.islice(each, 3)]
        ).mean()

    for train in (engine.verify_batch, engine.train_batch, engine.train_batch):
        optimizer.zero_grad()
        (loss := plain_loss()).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        torch.testing.assert_close(train(ours), loss.detach())
    state = engine.module.state_dict()
    assert len(state) < 9 if is_deep else len(state) == 9
    torch.testing.assert_close(
        state, {name: plain.state_dict()[name] for name in state}, rtol=1e-4, atol=1e-5
    )
    torch.testing.assert_close(engine.eval_batch(ours), plain_loss().detach())
    _, logits = engine.eval_batch(batches(7), return_logits=True, num_micro_batches=1)
    torch.testing.assert_close(
        logits, plain(next(batches(7))[0]) if engine.is_last_stage() else None, rtol=1e-4, atol=1e-4
    )


def test_verify_undivided_finds_a_layer_that_differs():
    engine = start(dist.get_world_size())
    batch = next(batches(0))
    engine.verify_undivided(PipelineModule(specs(), 1, loss_fn=loss_fn), batch)
    engine.train_batch(batches(0))
    other = specs()
    other[-2] = lambda inputs: 2 * inputs[0] - inputs[0].detach()
    with pytest.raises(deepshard.Error, match="the gradient of .* differs from the undivided model's"):
        engine.verify_undivided(PipelineModule(other, 1, loss_fn=loss_fn), batch)


def test_a_pipelines_checkpoint_loads_into_a_plain_model(shared_folder):
    engine = start(dist.get_world_size())
    engine.train_batch(batches(0))
    engine.save_checkpoint(shared_folder)
    other = deepshard.initialize(model=Plain(), optimizer=sgd, config=config_for(2))[0]
    other.load_checkpoint(shared_folder)
    state = engine.module.state_dict()
    torch.testing.assert_close(
        state, {name: other.module.state_dict()[name] for name in state}, rtol=0, atol=0
    )


def test_a_layers_exception_is_raised_on_its_rank_and_named_on_the_others():
    def broken(x):
        raise ZeroDivisionError("in the last layer")

    engine = start(dist.get_world_size(), layers=[*specs(), broken])
    with pytest.raises(
        ZeroDivisionError if engine.is_last_stage() else deepshard.Error, match="in the last layer"
    ):
        engine.train_batch(batches(0))


def test_layers_that_share_a_parameter_must_be_tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    with pytest.raises(deepshard.Error, match="TiedLayerSpec"):
        PipelineModule([first, second], 1)
