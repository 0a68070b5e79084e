import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from twins import STAGES, Twins, config_for, mlp, start, whole_state

import deepshard
from deepshard.zero import GatheredParameters, Init

# The first zero.Init of a process decides how much stays whole.
TIGHT = config_for(3, zero={"stage3_max_live_parameters": 1})


def wide():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(150, 150), nn.Tanh())
    model = nn.Sequential(
        nn.Linear(6, 150), block, copy.deepcopy(block), nn.Linear(150, 150), nn.Linear(150, 3)
    )
    model.register_buffer("table", torch.randn(150, 150))
    return model


@pytest.fixture(autouse=True)
def new_holder(monkeypatch):
    monkeypatch.setattr(deepshard._sharding, "_sharded_init", None)


@pytest.mark.parametrize("stage", [2, 3])
def test_init_shards_two_models_and_changes_no_value(stage):
    with Init(config_dict_or_path=TIGHT):
        first = wide()
        with Init(config_dict_or_path=TIGHT):
            second = wide()
    for model in (first, second):
        assert model[2][0].weight.ds_shape == (150, 150)
        with pytest.raises(RuntimeError, match="inside zero.GatheredParameters"):
            model[2][0].weight.sum()
        Twins(model, config_for(stage), plain=wide()).train()


@pytest.mark.parametrize(
    "zero",
    [
        {"stage3_max_live_parameters": "1"},
        {"stage3_max_live_parameters": 1.0},
        {"max_live_parameters": 1},
        {"Stage3_Max_Live_Parameters": 1, "reduce_bucket_size": "auto"},
    ],
)
def test_init_reads_its_config_as_the_engine_does(zero):
    with Init(config_dict_or_path={"train_batch_size": "auto", "zero_optimization": {"stage": 3, **zero}}):
        model = wide()
    with pytest.raises(RuntimeError, match="inside zero.GatheredParameters"):
        model[2][0].weight.sum()


@pytest.mark.parametrize("device", ["nvme", "NVMe"])
def test_init_passes_on_the_settings_for_nvme(device, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(deepshard._sharding, "sharded_init", lambda *settings: seen.append(settings))
    offload = {"device": device, "nvme_path": str(tmp_path)}
    with Init(config_dict_or_path=config_for(3, zero={"offload_param": offload})):
        pass
    assert seen == [(25_000_000, str(tmp_path))]


def test_init_takes_rank_0s_values_when_the_seeds_differ():
    with Init(config_dict_or_path=TIGHT):
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(*(nn.Linear(150, 150) for _ in range(3)))
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(150, 150) for _ in range(3)))
    torch.testing.assert_close(
        whole_state(start(model, TIGHT).module), dict(plain.state_dict()), rtol=0, atol=0
    )


@pytest.mark.parametrize("moment", ["inside Init", "after Init", *STAGES])
def test_the_modifier_ranks_edit_reaches_all(moment):
    last = dist.get_world_size() - 1

    def edit(model):
        with GatheredParameters(model[1].parameters(), modifier_rank=last):
            if dist.get_rank() == last:
                model[1][0].weight.data.copy_(torch.eye(150) * 0.5)

    with Init(config_dict_or_path=TIGHT, enabled=moment not in STAGES):
        model = wide()
        if moment == "inside Init":
            edit(model)
    if moment == "after Init":
        edit(model)
    plain = wide()
    plain[1][0].weight.data.copy_(torch.eye(150) * 0.5)
    twins = Twins(model, config_for(moment if moment in STAGES else 3), plain=plain)
    if moment in STAGES:
        edit(model)
    twins.train()


def test_different_edits_without_a_modifier_rank_are_an_error():
    engine = start(mlp(), config_for(3))
    weight = engine.module[0].weight
    with pytest.raises(RuntimeError, match="use zero.GatheredParameters"):
        weight.sum()
    with pytest.raises(deepshard.Error, match="0.weight"), GatheredParameters(weight):
        assert weight.ds_status == deepshard.zero.ZeroParamStatus.AVAILABLE
        weight.data.fill_(dist.get_rank())


def test_a_numpy_array_from_inside_the_block_keeps_its_values():
    engine = start(wide(), config_for(3))
    weight, arrays = engine.module[3].weight, []
    for value in range(3):
        with GatheredParameters(weight):
            arrays.append(weight.detach().fill_(value).cpu().numpy())
    assert [set(array.flat) for array in arrays] == [{0}, {1}, {2}]


def test_saving_a_sharded_parameter_is_an_error(shared_folder):
    engine = start(mlp(), config_for(3))
    with pytest.raises(RuntimeError, match="zero.GatheredParameters"):
        torch.save(engine.module.state_dict(), shared_folder / f"{dist.get_rank()}.pt")


def test_ranks_may_use_different_experts_of_a_leaf_module():
    class Experts(nn.ModuleList):
        def forward(self, x):
            return self[torch.randint(3, ()).item()](x)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), Experts(nn.Linear(5, 3) for _ in range(3)))
    deepshard.utils.set_z3_leaf_modules(model, [Experts])
    Twins(model, config_for(3, deepshard={"transport": "mpi"})).train(5)


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_ranks_may_generate_different_lengths_from_gathered_parameters(transport):
    twins = Twins(mlp(), config_for(3, deepshard={"transport": transport, "timeout_seconds": 10}))
    model, hooks = twins.engine.module, twins.engine.optimizer.parameter_offload
    for _ in range(3):
        with GatheredParameters(model.parameters()), torch.no_grad():
            # TRL reads these to take DeepSpeed's hooks off the model, and to put them back.
            assert not [*hooks.module.ds_external_parameters(), *hooks.forward_hooks, *hooks.backward_hooks]
            for x in torch.randn(3 * dist.get_rank(), 2, 6):
                torch.testing.assert_close(model(x), twins.plain(x))
            hooks._register_deepspeed_module(hooks.module)
        twins.train(1)
