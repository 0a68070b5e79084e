"""The steps by which an engine takes a model, an optimizer and a scheduler, and gives the model back."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn, optim

from . import _C, _config, _experts, _sharding, checkpointing
from ._logging import logger
from ._optimizer import OptimizerAdapter, optimizer_of_config
from ._unsupported import refuse
from .zero import GatheredParameters, Init

if TYPE_CHECKING:
    from .runtime.engine import DeepSpeedEngine


def overrides_for(model: nn.Module, config: dict[str, Any]) -> dict[str, Any]:
    overrides = {
        f"activation_checkpointing.{key}": value for key, value in checkpointing._take_options().items()
    }
    if leaves := [name for name, module in model.named_modules() if vars(module).get("_z3_leaf")]:
        key = "zero_optimization.leaf_module.names"
        overrides[key] = [*_config.lookup(config, key, []), *leaves]
    if config.get("steps_per_print") == math.inf:  # accelerate's way to say "never"
        overrides["steps_per_print"] = None
    return overrides


def require_supported(model: nn.Module, setting: Callable[..., Any]) -> None:
    if setting("tensor_parallel.autotp_size", 1) > 1:
        refuse("tensor_parallel.autotp_size for a Python model", "remove the key, and use ZeRO stage 3")
    if Init.depth > 0:
        raise _C.Error("initialize was called inside zero.Init; leave it first")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise _C.Error(
            "the engine averages the gradients itself; pass it the model without DistributedDataParallel"
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise _C.Error(f"{name} has no shape yet; run the lazy module once before initialize")
        if tensor.is_meta:
            raise _C.Error(f"{name} is on the meta device; build the model inside zero.Init instead")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            refuse(f"{name}, which is a {type(tensor).__name__}", "use ordinary tensors")


def take_model(model: nn.Module, device: torch.device) -> None:
    """Collective. Ends the engine that has the model, if there is one, and moves the model to the device."""
    params = {id(param) for param in model.parameters()}
    for engine in list(_sharding.engines.values()):
        if engine._param_ids == params:
            engine._close()
        elif not params.isdisjoint(engine._param_ids):
            raise _C.Error(
                "another engine has some of this model's parameters; destroy that one first, or leave the "
                "shared module out of one of the two models"
            )
    _experts.join(model)  # its last engine may have been dropped
    if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
        is_sharded = any(hasattr(param, "ds_id") for param in model.parameters())
        with _sharding.sharding_new_tensors(_sharding.current_sharded_init() if is_sharded else None):
            model.to(device)


def make_optimizer(
    model: nn.Module, optimizer: Any, model_parameters: Iterable[Any] | None, resolution: _C.Resolution | None
) -> optim.Optimizer | None:
    """`resolution` is None unless the config's optimizer is to be used."""
    params = list(model.parameters() if model_parameters is None else model_parameters)
    if resolution is not None:
        # A pipeline stage may have no parameters.
        return optimizer_of_config(params or [{"params": []}], resolution.optimizer, model)
    if callable(optimizer) and not isinstance(optimizer, optim.Optimizer):
        optimizer = optimizer(params)
    if optimizer is not None and not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"the optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    return optimizer


def make_scheduler(scheduler: Any, optimizer: optim.Optimizer | None) -> Any:
    if scheduler is None:
        return None
    if optimizer is None:
        raise _C.Error(
            'lr_scheduler needs an optimizer; pass one to initialize, or add "optimizer" to the config'
        )
    if not hasattr(scheduler, "step") or isinstance(scheduler, type):
        scheduler = scheduler(optimizer)
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise _C.Error(
            "lr_scheduler belongs to another optimizer, so it would have no effect; pass that optimizer "
            "too, or pass a function that makes the scheduler from an optimizer"
        )
    return scheduler


@contextlib.contextmanager
def freezing(optimizer: OptimizerAdapter, model: nn.Module) -> Iterator[None]:
    """Freezes the parameters that the optimizer leaves out. For inference, that lasts only for the block."""
    for param in optimizer.left_out:
        param.requires_grad_(False)
    try:
        yield
    except BaseException:
        optimizer.release()
        raise
    if optimizer.optimizer is None:
        optimizer.release()
    elif optimizer.left_out and torch.distributed.get_rank() == 0:
        first = next(name for name, param in model.named_parameters() if param is optimizer.left_out[0])
        count = len(optimizer.left_out)
        logger.warning(
            "warning: the optimizer leaves out %d of the parameters, such as %s, so they are frozen",
            count,
            first,
        )


@contextlib.contextmanager
def keeping_parameters(engine: "DeepSpeedEngine") -> Iterator[None]:
    """Collective at stage 3, where the engine's shards end with it.

    They move to the holder of `zero.Init`. It is also collective if the experts are divided, and joins them.
    """
    copies = []
    if engine.zero_optimization_stage() == 3:
        shards = engine.dp_world_size == engine.world_size > 1
        divided = _experts.groups_of_divided(engine.module)
        for param in engine.module.parameters():
            with (
                GatheredParameters(param),
                _sharding.sharding_new_tensors(
                    _sharding.sharded_init() if shards and id(param) not in divided else None
                ),
            ):
                copies.append((param, param.detach().clone()))
    yield
    for param, values in copies:
        param.data = values
    _experts.join(engine.module)
