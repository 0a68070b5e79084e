import copy
import functools

import architectures
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twins import STAGES, Twins, config_for, start, train

import deepshard

# Ranks that share memory read each other's shards at stage 3. The other transports gather them.
LAYOUTS = [*((stage, "auto") for stage in STAGES), (3, "mpi")]
TRANSFORMERS = ["bert", "t5", "vit", "whisper", "llama"]
every_layout = pytest.mark.parametrize(("stage", "transport"), LAYOUTS)


def build(name):
    torch.manual_seed(0)
    return getattr(architectures, name)()


def config_of(stage, transport, **others):
    return config_for(
        stage, accumulation=2, gradient_clipping=1.0, deepshard={"transport": transport}, **others
    )


@every_layout
@pytest.mark.parametrize("name", [*TRANSFORMERS, "resnet", "lstm"])
def test_a_model_equals_plain_training(name, stage, transport):
    model, loss_of = build(name)
    Twins(model, config_of(stage, transport), loss_of).train()


@every_layout
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_lora_equals_plain_training(name, stage, transport):
    model, loss_of = build(name)
    Twins(architectures.with_lora(model), config_of(stage, transport), loss_of).train()


@every_layout
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["t5", "llama"])
def test_gradient_checkpointing_enable_equals_plain_training(name, reentrant, stage, transport):
    model, loss_of = build(name)
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    Twins(model, config_of(stage, transport), loss_of, plain=plain).train()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_plain_backward_reaches_adapters_that_reentrant_checkpoints_hide(stage):
    model, loss_of = build("llama")
    model = architectures.with_lora(model)
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    Twins(model, config_of(stage, "mpi"), loss_of, plain=plain).train(backward=torch.Tensor.backward)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_can_use_the_engines_checkpoint(name, stage):
    model, loss_of = build(name)
    plain = copy.deepcopy(model)
    model._set_gradient_checkpointing(True, deepshard.checkpointing.checkpoint)
    options = {"partition_activations": True, "cpu_checkpointing": True}
    Twins(model, config_of(stage, "auto", activation_checkpointing=options), loss_of, plain=plain).train()


@every_layout
def test_a_unet_whose_checkpointed_blocks_take_lists_equals_one_without_checkpoints(stage, transport):
    torch.manual_seed(0)
    plain = architectures.UNet(lambda block, maps: block(maps))
    model = copy.deepcopy(plain)
    model.run = deepshard.checkpointing.checkpoint
    Twins(model, config_of(stage, transport), architectures.unet_loss, plain=plain).train()


@every_layout
def test_a_unet_with_pytorchs_checkpoint_equals_plain_training(stage, transport):
    torch.manual_seed(0)
    model = architectures.UNet(functools.partial(checkpoint, use_reentrant=False))
    Twins(model, config_of(stage, transport), architectures.unet_loss).train()


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_generate_works_on_the_module_at_stage_3(transport):
    model, loss_of = build("t5")
    twins = Twins(model, config_of(3, transport), loss_of).train(1)
    prompt = architectures.tokens() * 0 + 5
    outputs = [net.eval().generate(prompt, max_new_tokens=4) for net in (model, twins.plain)]
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    "precision",
    [
        {"bf16": {"enabled": True}},
        {"fp16": {"enabled": True, "loss_scale": 64}},
        {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    ],
)
@pytest.mark.parametrize("name", ["vit", "llama"])
def test_16_bits_stay_near_fp32(name, precision):
    runs = []
    for settings in ({}, precision):
        model, loss_of = build(name)
        model.gradient_checkpointing_enable()
        runs.append(train(start(model, config_of(3, "auto", **settings)), 3, loss_of))
    assert runs[1] != runs[0]
    assert runs[1] == pytest.approx(runs[0], rel=2e-2)
