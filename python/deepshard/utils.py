"""DeepSpeed's logger, and its functions for reading sharded values."""

import logging
from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor, nn

from . import _C, _sharding
from ._logging import logger
from ._unsupported import refuse_other_names
from .runtime.dataloader import RepeatingLoader

__all__ = [
    "RepeatingLoader",
    "log_dist",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "set_z3_leaf_modules",
]


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Collective. Returns the gradient so far, averaged and not yet clipped, or None for a frozen parameter.

    Call it between `backward` and the optimizer step.
    """
    return _engine_of(param).gradient(param) if param.requires_grad else None


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    """Collective. Returns a copy of the parameter, from its master weight if it has one."""
    return _engine_of(param).master_weight(param).float()


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    """Collective. Returns a copy of one of the parameter's tensors of optimizer state, such as "exp_avg"."""
    return _engine_of(param).optimizer_state(param, optim_state_key)


def _engine_of(param: Tensor) -> _C.Engine:
    if (engine := _sharding.owner_of(param)) is None:
        raise _C.Error("the tensor is not a parameter of any engine's model; call initialize first")
    engine._follow_cleared_gradients()
    return engine._native


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Makes stage 3 gather the modules of these classes as a unit. Call it before `initialize`."""
    if any(_sharding.owner_of(param) for param in model.parameters()):
        raise _C.Error("set_z3_leaf_modules must be called before initialize")
    classes = list(leaf_module_classes)
    types = tuple(kind for kind in classes if isinstance(kind, type))
    leaves = [
        module for module in model.modules() if isinstance(module, types) or type(module).__name__ in classes
    ]
    if not leaves and raise_if_not_found:
        raise ValueError(f"the model has no module of the classes {classes}")
    for module in leaves:
        vars(module)["_z3_leaf"] = True
    return leaves


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    """Logs the message on the given ranks. The rank -1 stands for all."""
    if not dist.is_initialized() or not {-1, dist.get_rank()}.isdisjoint(ranks or ()):
        logger.log(level, "%s", message)


__getattr__ = refuse_other_names(__name__)
