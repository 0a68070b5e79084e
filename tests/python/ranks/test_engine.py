import argparse
import copy
import gc
import json
import logging
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from twins import STAGES, Twins, config_for, mlp, regression, seed_micro_batch, sgd, start, train, whole_state

import deepshard
from deepshard.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state

every_stage = pytest.mark.parametrize("stage", STAGES)


@every_stage
@pytest.mark.parametrize(
    "backward",
    [
        lambda loss: loss.backward(),
        lambda loss: torch.autograd.backward([loss / 4, loss * 0.75]),
        lambda loss: loss.expand(2).backward(torch.tensor([0.25, 0.75])),
        lambda loss: (loss * 0.5).backward(retain_graph=True) or (loss * 0.5).backward(),
    ],
)
def test_a_plain_backward_equals_plain_training(stage, backward):
    Twins(mlp(), config_for(stage, 2, deepshard={"transport": "mpi"})).train(backward=backward)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@every_stage
def test_a_plain_backward_follows_submodules_custom_functions_and_distributions(stage):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = mlp(), nn.Linear(3, 4)

        def forward(self, x):
            return torch.distributions.Categorical(logits=self.head(x))

    def loss_of(net):
        return Double.apply(net(net.body(torch.randn(2, 6))).entropy()).mean()

    Twins(Policy(), config_for(stage), loss_of).train(backward=lambda loss: loss.backward())


@every_stage
def test_a_gradient_penalty_equals_plain_training(stage):
    def loss_of(net):
        x = torch.randn(2, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        return slope.square().mean() / 10

    Twins(mlp(), config_for(stage), loss_of).train()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_compiled_model_and_a_compiled_loss_equal_plain_training(stage):
    criterion = torch.compile(lambda y: y.square().mean(), backend="aot_eager", fullgraph=True)
    model = mlp()
    model.compile(backend="aot_eager")
    Twins(model, config_for(stage), lambda net: criterion(net(torch.randn(2, 6)))).train(
        backward=torch.Tensor.backward
    )


def test_pytorch_is_itself_again_after_a_step_and_other_graphs_are_left_alone():
    for other in list(deepshard._plain_backward._watching):  # engines of earlier tests
        deepshard._plain_backward.stop_watching(other)
    before = dict(vars(torch.autograd))
    engine, bystander = start(mlp(), config_for()), mlp()
    loss = regression(engine)
    regression(bystander).backward()
    assert type(loss) is torch.Tensor and bystander[0].weight.grad.any()
    loss.backward()
    engine.step()
    assert vars(torch.autograd) == before


def test_the_gradient_of_an_input_alone_leaves_the_parameters_out():
    twins = Twins(mlp(), config_for(3, deepshard={"transport": "mpi"}))
    inputs = [torch.ones(6, requires_grad=True) for _ in range(2)]
    for net, x in zip((twins.engine, twins.plain), inputs):
        net(x).sum().backward(inputs=[x])
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    twins.train()


def test_a_backward_that_the_engine_cannot_follow_is_an_error():
    first, second = start(mlp(), config_for()), start(mlp(), config_for())
    with pytest.raises(deepshard.Error, match="several engines"):
        (regression(first) + regression(second)).backward()
    first = start(mlp(), config_for())
    first.module[0].weight.sum().backward()
    with pytest.raises(deepshard.Error, match=r"call engine.backward\(loss\)"):
        first.step()


@every_stage
@pytest.mark.parametrize("scale_wrt_gas", [False, True])
def test_set_boundaries_allow_windows_of_any_length(stage, scale_wrt_gas):
    twins = Twins(mlp(), config_for(stage, 3))
    engine = twins.engine
    for length in (3, 1, 4):
        twins.plain_gradients(length)
        for micro in range(length):
            seed_micro_batch(twins.steps, micro)
            engine.set_gradient_accumulation_boundary(is_boundary=micro + 1 == length)
            engine.backward(
                regression(engine) / length * (3 if scale_wrt_gas else 1), scale_wrt_gas=scale_wrt_gas
            )
        engine.step()
        assert engine.get_global_grad_norm() == pytest.approx(twins.plain_update(), rel=1e-5)
    twins.compare()
    assert (engine.global_steps, engine.micro_steps) == (3, 8)


@every_stage
def test_full_gradients_weights_and_moments_can_be_read(stage):
    twins = Twins(mlp(), config_for(stage)).train(2)
    engine = twins.engine
    twins.plain_gradients(1)
    seed_micro_batch(2, 0)
    engine.backward(regression(engine))
    for ours, plain in zip(engine.parameters(), twins.plain.parameters(), strict=True):
        torch.testing.assert_close(safe_get_full_grad(ours), plain.grad)
        torch.testing.assert_close(safe_get_full_fp32_param(ours), plain.detach())
        momentum = twins.optimizer.state[plain]["momentum_buffer"]
        torch.testing.assert_close(safe_get_full_optimizer_state(ours, "momentum_buffer"), momentum)
    with pytest.raises(RuntimeError, match=r"safe_get_full_grad, clip it with the config"):
        nn.utils.clip_grad_norm_(engine.parameters(), 1)


@every_stage
@pytest.mark.parametrize(
    "owner", [lambda engine: engine, lambda engine: engine.module, lambda engine: engine.optimizer]
)
def test_zero_grad_drops_a_backward_but_not_the_accumulated_micro_batches(stage, owner):
    twins = Twins(mlp(), config_for(stage, 2))
    engine, zero_grad = twins.engine, owner(twins.engine).zero_grad
    for skips_step in (False, True):
        engine.backward(regression(engine) * 100)
        zero_grad()
        if not skips_step:
            engine.step()
    twins.train(backward=lambda loss: zero_grad() or engine.backward(loss))


def test_dropping_gradients_that_the_engine_cannot_separate_is_an_error():
    engine = start(mlp(), config_for(2, 2))
    train(engine, 1)
    engine.backward(regression(engine))
    engine.step()
    engine.backward(regression(engine))
    with pytest.raises(deepshard.Error, match="already part of the sum"):
        engine.zero_grad()
    engine.module[2].bias.grad = None
    with pytest.raises(deepshard.Error, match="2.bias was set to None"):
        engine.step()


def test_a_boundary_may_end_a_window_that_the_engine_has_counted():
    twins = Twins(mlp(), config_for(2, 4))
    twins.plain_gradients(2)
    for micro in range(2):
        seed_micro_batch(0, micro)
        twins.engine.set_gradient_accumulation_boundary(True if micro == 1 else None)
        twins.engine.backward(regression(twins.engine) * 2)
        twins.engine.step()
    twins.plain_update()
    twins.compare()


def test_a_tensor_outside_the_model_gets_the_gradient_of_the_divided_loss():
    engine = start(mlp(), config_for(2, 4))
    weight, loss = torch.ones((), requires_grad=True), regression(engine)
    engine.backward(loss * weight)
    assert weight.grad.item() == pytest.approx(loss.item() / 4)


@pytest.mark.parametrize("call", ["destroy", "initialize"])
def test_stage_3s_weights_survive_the_handling_of_an_exception(call):
    model = mlp()
    engine = start(model, config_for(3))
    try:
        raise MemoryError
    except MemoryError:
        engine = engine.destroy() if call == "destroy" else start(model, config_for(3))
    gc.collect()
    torch.testing.assert_close(whole_state(model), dict(mlp().state_dict()))


def test_two_engines_train_a_gan():
    def networks():
        torch.manual_seed(0)
        return nn.Linear(4, 6), mlp()

    plains, engines = networks(), [start(net, config_for(3)) for net in networks()]
    optimizers = [sgd(net.parameters()) for net in plains]
    for step in range(4):
        learner = step % 2
        noise = [
            torch.randn(2, 4, generator=torch.Generator().manual_seed(step + rank))
            for rank in range(dist.get_world_size())
        ]
        plains[learner].zero_grad()
        plains[1](plains[0](torch.cat(noise))).square().mean().backward()
        optimizers[learner].step()
        engines[learner].backward(engines[1](engines[0](noise[dist.get_rank()])).square().mean())
        engines[learner].step()
    for engine, plain in zip(engines, plains):
        torch.testing.assert_close(whole_state(engine.module), dict(plain.state_dict()))


@every_stage
def test_verify_passes_and_finds_a_model_that_changes(stage):
    engine = start(mlp(), config_for(stage, 2), lambda params: torch.optim.AdamW(params, lr=0.01))
    for _ in range(4):
        engine.verify(regression, engine)
        engine.step()
    assert engine.global_steps == 2
    factors = iter([1, 2])
    engine = start(mlp(), config_for(stage))
    with pytest.raises(deepshard.Error, match="differs from plain training"):
        engine.verify(lambda: regression(engine) * next(factors))


@pytest.mark.parametrize("device", ["cpu", "nvme"])
def test_offload_equals_plain_training(device, shared_folder):
    offload = {"device": device, **({"nvme_path": shared_folder} if device == "nvme" else {})}
    Twins(mlp(), config_for(3, 2, zero={"offload_optimizer": offload, "offload_param": offload})).train()


def test_an_overflow_skips_the_step_and_the_scheduler():
    config = config_for(2, fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1})
    engine = start(
        mlp(), config, lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1)
    )
    before = whole_state(engine.module)
    (regression(engine) * (1e9 if dist.get_rank() == 0 else 1)).backward()
    engine.step()
    assert (engine.optimizer.overflow, engine.was_step_applied(), engine.skipped_steps) == (True, False, 1)
    assert (engine.get_lr(), engine.loss_scale()) == ([0.05], 128)
    torch.testing.assert_close(whole_state(engine.module), before, rtol=0, atol=0)


def test_an_engine_without_an_optimizer_is_for_inference_and_hands_the_model_on():
    model = mlp()
    plain, x = copy.deepcopy(model), torch.ones(2, 6)
    engine, optimizer, _, _ = deepshard.initialize(model=model, config=config_for(3))
    assert optimizer is None
    torch.testing.assert_close(engine(x), plain(x))
    with pytest.raises(deepshard.Error, match="no optimizer"):
        engine.backward(regression(engine))
    twins = Twins(model, config_for(3), plain=plain).train()
    twins.engine.destroy()
    torch.testing.assert_close(model(x), plain(x))


def test_a_dropped_engine_frees_its_model():
    engine = start(mlp(), config_for(3), lambda params: torch.optim.RMSprop(params))
    train(engine, 1)
    references = [weakref.ref(engine), weakref.ref(engine.module), weakref.ref(engine.optimizer)]
    del engine
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_non_persistent_buffer_stays_on_its_rank():
    model = mlp()
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    engine = start(model, config_for(2))
    model.cache = torch.full([1 + dist.get_rank()], float(dist.get_rank()))
    train(engine, 1)
    assert model.cache.tolist() == [dist.get_rank()] * (1 + dist.get_rank())


def test_the_loader_divides_the_data_and_reshuffles_it():
    _, _, loader, _ = deepshard.initialize(
        model=mlp(), optimizer=sgd, config=config_for(), training_data=range(24)
    )
    epochs = [torch.cat(list(loader)).tolist() for _ in range(2)]
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, epochs[0])
    assert sorted(sum(seen, [])) == list(range(24))
    assert epochs[0] != epochs[1]


def test_the_config_may_come_from_arguments_and_a_file_as_people_save_it(shared_folder):
    file = shared_folder / f"rank {dist.get_rank()} é.json"
    text = json.dumps(config_for(1, 4, optimizer={"type": "Adam"}, steps_per_print=1), indent=2)
    file.write_text("// ours\r\n" + text.replace("\n", "\r\n"), encoding="utf-16")
    args = deepshard.add_config_arguments(argparse.ArgumentParser()).parse_args(
        ["--deepspeed_config", str(file)]
    )
    args.local_rank = -1
    engine, *_ = deepshard.initialize(args, mlp())
    assert args.local_rank == dist.get_rank()
    assert engine.get_batch_info() == (8 * dist.get_world_size(), 2, 4)
    assert engine.config["zero_optimization"]["stage"] == engine.zero_optimization_stage() == 1
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    deepshard.utils.logger.addHandler(handler)
    train(engine, 1)
    deepshard.utils.logger.removeHandler(handler)
    assert [line[:12] for line in lines] == ["step 1: loss"] * (dist.get_rank() == 0)


def test_other_spellings_of_a_key_reach_the_package():
    config = config_for(
        3, zero={"stage3_gather_fp16_weights_on_model_save": False}, Optimizer={"type": "SGD"}
    )
    engine, optimizer, _, _ = deepshard.initialize(model=mlp(), config=config)
    assert optimizer.param_groups[0]["nesterov"] is False
    assert not engine.zero_gather_16bit_weights_on_model_save()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": {**config_for(), "zero_optimization": {"stage": 4}}}, "zero_optimization.stage"),
        ({"config": config_for(optimizer="Adam"), "optimizer": None}, 'optimizer: is "Adam"'),
        ({"config": "absent.json"}, "absent.json"),
        ({"config": {"train_batch_size": "auto"}}, "only the Trainer"),
        ({"config": None}, "needs one config"),
        ({"config": config_for(tensor_parallel={"autotp_size": 2})}, "autotp_size"),
        ({"mpu": object()}, "mpu"),
        ({"model": nn.LazyLinear(3)}, "lazy module"),
        ({"model": nn.Linear(3, 3, device="meta")}, "meta device"),
        ({"optimizer": sgd(mlp().parameters())}, "not one of the model's parameters"),
        ({"lr_scheduler": torch.optim.lr_scheduler.StepLR(sgd(mlp().parameters()), 1)}, "another optimizer"),
    ],
)
def test_initialize_names_what_is_wrong(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        deepshard.initialize(**{"model": mlp(), "optimizer": sgd, "config": config_for(), **arguments})


def test_other_parts_of_deepspeed_are_errors_that_name_them():
    engine = start(mlp(), config_for())
    for owner, name in [
        (deepshard, "init_inference"),
        (deepshard.zero, "TiledLinear"),
        (engine, "offload_states"),
    ]:
        assert not hasattr(owner, name)
        with pytest.raises(AttributeError, match=name):
            getattr(owner, name)
    with pytest.raises(NotImplementedError, match="engine.compile"):
        engine.compile()


@pytest.mark.parametrize("seed", range(12))
def test_random_jobs_equal_plain_training(seed):
    draw = random.Random(seed)
    widths = [6, *(draw.randint(1, 40) for _ in range(draw.randint(1, 4))), 3]
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(
            nn.Sequential(nn.Linear(a, b, bias=draw.random() < 0.7), nn.Tanh())
            for a, b in zip(widths, widths[1:])
        )
    )
    for param in list(model.parameters())[:-1]:
        param.requires_grad_(draw.random() < 0.8)
    groups = [draw.randrange(3) for _ in model.parameters()]
    kind = draw.choice([torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.RMSprop])
    options = [
        {"lr": draw.uniform(0.001, 0.02), "weight_decay": draw.choice([0, 0.1]), "eps": 1e-3}
        for _ in range(3)
    ]

    def optimizer(net):
        members = [[param for param, group in zip(net.parameters(), groups) if group == i] for i in range(3)]
        return kind([{"params": params, **values} for params, values in zip(members, options)])

    zero = {"reduce_bucket_size": draw.choice([1, 300, 10**6])}
    transport = {"transport": draw.choice(["auto", "mpi"])}
    config = config_for(
        draw.choice(STAGES),
        draw.randint(1, 3),
        zero,
        gradient_clipping=draw.choice([0, 0.1]),
        deepshard=transport,
    )
    Twins(model, config, optimizer=optimizer).train()
