import argparse
import collections
import functools
import pickle
import random
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from architectures import llama, with_lora
from test_optimizers import Counting
from torch import optim
from torch.optim import lr_scheduler
from transformers import AutoModelForCausalLM
from twins import config_for, mlp, regression, sgd, start, train, whole_state

import deepshard
from deepshard._import import import_checkpoint

SCHEDULERS = {
    "multi-step": functools.partial(lr_scheduler.MultiStepLR, milestones=[1, 4], gamma=0.5),
    "one cycle": functools.partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=9),
    "cosine": functools.partial(lr_scheduler.CosineAnnealingLR, T_max=8),
    "the config's": None,
}
WARM_UP = {
    "type": "WarmupDecayLR",
    "params": {"warmup_num_steps": 3, "total_num_steps": 9, "warmup_max_lr": 0.01},
}


def assert_same(first, second):
    torch.testing.assert_close(whole_state(first.module), whole_state(second.module), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        (optim.AdamW, (3, 1)),
        (optim.RMSprop, (0, 3)),
        (optim.Adamax, (2, 0)),
        (optim.NAdam, (2, 2)),
        (Counting, (1, 1)),
        (None, (1, 2)),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(kind, stages, scheduler, shared_folder):
    def engine_of(stage, seed):
        blocks = {} if SCHEDULERS[scheduler] else {"scheduler": WARM_UP}
        blocks |= {} if kind else {"optimizer": {"type": "Adam"}}
        return start(mlp(seed), config_for(stage, 2, **blocks), kind, lr_scheduler=SCHEDULERS[scheduler])

    unbroken, resumed = engine_of(stages[0], 0), engine_of(stages[1], 1)
    train(unbroken, 3)
    assert unbroken.save_checkpoint(shared_folder)
    path, state = resumed.load_checkpoint(shared_folder)
    assert (Path(path).parent, state, resumed.global_steps) == (shared_folder / "global_step3", {}, 3)
    assert resumed.get_lr() == unbroken.get_lr()
    assert train(resumed, 3) == pytest.approx(train(unbroken, 3), rel=1e-5)
    assert_same(resumed, unbroken)


def test_a_scheduler_that_the_script_steps_and_saves_resumes_with_the_configs_optimizer(shared_folder):
    engines = [
        start(mlp(), config_for(1, optimizer={"type": "Adam", "params": {"lr": 0.01}}), None)
        for _ in range(2)
    ]
    schedulers = [lr_scheduler.ConstantLR(engine.optimizer, 0.25, 1) for engine in engines]
    train(engines[0], 1)
    schedulers[0].step()
    engines[0].save_checkpoint(shared_folder, client_state=schedulers[0].state_dict())
    schedulers[1].load_state_dict(engines[1].load_checkpoint(shared_folder)[1])
    assert engines[1].get_lr() == engines[0].get_lr() == [0.01]


def test_client_state_comes_back_without_pickle(shared_folder, monkeypatch):
    plain = {
        "rank": dist.get_rank(),
        "args": argparse.Namespace(output=Path("a b"), dtype=torch.bfloat16, best=float("inf")),
        "random": random.getstate(),
        (1, "key"): [None, b"\xff", {2.5}, collections.Counter("aab"), ["tuple", []], "\ud800é"],
    }
    arrays = {
        "numpy": numpy.random.get_state()[1],
        "scalar": numpy.float32(2),
        "tensor": torch.arange(6).view(2, 3).T,
        "complex": torch.tensor([1j]),
    }
    model = mlp()
    exotic = {"turns": torch.tensor([1 + 2j]), "links": torch.eye(3).to_sparse()}
    for name, value in exotic.items():
        model.register_buffer(name, value.clone())
    engine = start(model, config_for(2))
    engine.save_checkpoint(shared_folder, "best", plain | arrays)
    model.turns.zero_()
    model.links = model.links * 0
    for module, name in ((pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.delattr(module, name)
    _, state = engine.load_checkpoint(shared_folder)
    monkeypatch.undo()
    torch.testing.assert_close({key: state.pop(key) for key in arrays}, arrays)
    assert state == plain
    torch.testing.assert_close(dict(model.named_buffers()), exotic)


def test_a_state_that_needs_pickle_is_refused_on_all_ranks_before_anything_is_written(shared_folder):
    engine = start(mlp(), config_for(2))
    with pytest.raises((TypeError, deepshard.Error), match=r"client_state\['hooks'\]\[0\] is a function"):
        engine.save_checkpoint(shared_folder, client_state={"hooks": [sgd] if dist.get_rank() == 0 else []})
    assert list(shared_folder.iterdir()) == []
    train(engine, 1)


def test_tags_and_latest_choose_the_checkpoint(shared_folder):
    engine = start(mlp(), config_for(1))
    assert engine.load_checkpoint(shared_folder / "absent") == (None, None)
    for step, tag, is_latest in ((1, "best", False), (2, None, True), (3, "best", False)):
        train(engine, 1)
        engine.save_checkpoint(shared_folder, tag, {"step": step}, is_latest)
        if step == 1:
            with pytest.raises(deepshard.Error, match="no file named latest"):
                engine.load_checkpoint(shared_folder)
    assert engine.load_checkpoint(shared_folder, "best")[1] == {"step": 3}
    assert engine.load_checkpoint(shared_folder)[1] == {"step": 2}
    with pytest.raises(deepshard.Error, match="no checkpoint in .*worst"):
        engine.load_checkpoint(shared_folder, "worst")
    with pytest.raises(deepshard.Error, match="same tag"):
        engine.save_checkpoint(shared_folder, dist.get_rank())


def test_an_imported_checkpoint_may_lack_frozen_parameters_but_no_others(shared_folder):
    tests = Path(__file__).parents[2]
    if dist.get_rank() == 0:
        import_checkpoint(tests / "python/jobs/saved_by_deepspeed/stage2", shared_folder)
    dist.barrier()

    def resumed(trains):
        model = AutoModelForCausalLM.from_pretrained(tests / "pretrained/families/llama", dtype=torch.float32)
        model.extra = torch.nn.Parameter(torch.ones(5), requires_grad=trains)
        groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
        engine = start(model, config_for(3), torch.optim.AdamW([{"params": []}, *groups]))
        engine.load_checkpoint(shared_folder)
        return engine

    engine = resumed(False)
    assert engine.global_steps == 5
    assert engine.get_lr()[1:] == pytest.approx([0.009] * 2)
    assert whole_state(engine.module)["extra"].tolist() == [1] * 5
    with pytest.raises(deepshard.Error, match="lacks extra"):
        resumed(True)


def test_a_checkpoint_of_deepspeeds_is_refused(shared_folder):
    (shared_folder / "one").mkdir(exist_ok=True)
    (shared_folder / "one" / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(deepshard.Error, match="deepshard import"):
        start(mlp(), config_for(1)).load_checkpoint(shared_folder, "one")


def test_a_save_between_micro_batches_does_not_disturb_the_step(shared_folder):
    engines = [start(mlp(), config_for(2, 2)) for _ in range(2)]
    for engine in engines:
        torch.manual_seed(dist.get_rank())
        for _ in range(4):
            engine.backward(regression(engine))
            engine.step()
            if engine is engines[0]:
                engine.save_checkpoint(shared_folder)
    assert_same(*engines)


@pytest.mark.parametrize(
    ("flags", "steps", "lr"),
    [
        ({"load_module_only": True}, 0, 0.05),
        ({"load_optimizer_states": False}, 2, 0.025),
        ({"load_optimizer_states": False, "load_lr_scheduler_states": False}, 2, 0.05),
    ],
)
def test_parts_of_a_checkpoint_can_be_left_out(flags, steps, lr, shared_folder):
    saved, loading = (
        start(mlp(seed), config_for(2), lr_scheduler=SCHEDULERS["multi-step"]) for seed in (0, 1)
    )
    train(saved, 2)
    saved.save_checkpoint(shared_folder)
    loading.load_checkpoint(shared_folder, **flags)
    assert_same(saved, loading)
    assert (loading.global_steps, loading.get_lr()) == (steps, [lr])
    assert not deepshard.utils.safe_get_full_optimizer_state(
        loading.module[0].weight, "momentum_buffer"
    ).any()


def test_frozen_parameters_can_be_left_out_for_the_same_base_only(shared_folder):
    def engine_of(seed, stage):
        torch.manual_seed(seed)
        return start(with_lora(llama()[0]), config_for(stage))

    saved, loss_of = engine_of(0, 3), llama()[1]
    train(saved, 2, loss_of)
    saved.save_checkpoint(shared_folder, exclude_frozen_parameters=True)
    assert "embed_tokens" not in next(shared_folder.glob("*/*/manifest.json")).read_text()
    resumed = engine_of(0, 1)
    resumed.load_checkpoint(shared_folder, load_module_strict=False)
    assert train(resumed, 2, loss_of) == pytest.approx(train(saved, 2, loss_of), rel=1e-5)
    with pytest.raises(deepshard.Error, match="the model that it was trained from"):
        engine_of(1, 3).load_checkpoint(shared_folder)


@pytest.mark.parametrize("stage", [1, 3])
def test_save_16bit_model_writes_the_whole_state_dict(stage, shared_folder):
    engine = start(mlp(), config_for(stage, bf16={"enabled": True}))
    train(engine, 1)
    assert engine.save_16bit_model(shared_folder / "out")
    saved = torch.load(shared_folder / "out" / "pytorch_model.bin")
    assert saved["0.weight"].dtype == torch.bfloat16
    torch.testing.assert_close(dict(saved), whole_state(engine.module), rtol=0, atol=0)
