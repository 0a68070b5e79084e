"""Activation checkpointing that follows the config's `activation_checkpointing` block."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from . import _C, _config, _sharding
from ._logging import logger
from ._unsupported import refuse, refuse_other_names

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_is_configured = False
_for_next_engine: dict[str, Any] = {}


def checkpoint(
    function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Returns `function(*args, **kwargs)`, but keeps only the arguments for backward, and recomputes the
    rest.

    Tensors may be inside lists, tuples and dictionaries. Gradients, buffers and random numbers equal those of
    a direct call, or backward raises an error.
    """
    leaves, structure = tree_flatten((args, kwargs))
    slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def recompute(tensors: list[Tensor]) -> None:
        filled = list(others)
        for slot, tensor in zip(slots, tensors):
            filled[slot] = tensor
        same_args, same_kwargs = tree_unflatten(filled, structure)
        function(*same_args, **same_kwargs)

    modules = [
        item for item in (getattr(function, "__self__", function), *others) if isinstance(item, nn.Module)
    ]
    name = (
        type(modules[0]).__name__ if modules else getattr(function, "__qualname__", type(function).__name__)
    )
    tensors = [leaves[slot] for slot in slots]
    return _C.checkpoint(name, tensors, modules, lambda: function(*args, **kwargs), recompute)


non_reentrant_checkpoint = checkpoint


def configure(
    mpu_: Any,
    deepspeed_config: _config.ConfigLike | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Sets options for the next `initialize`. An engine follows its own config without this call."""
    global _is_configured
    if mpu_ is not None:
        refuse("checkpointing.configure with an mpu", "pass None")
    config = (
        {}
        if deepspeed_config is None
        else _config.as_dict(deepspeed_config, _config.source_of(deepspeed_config))
    )
    given = {
        "partition_activations": partition_activations,
        "contiguous_memory_optimization": contiguous_checkpointing,
        "number_checkpoints": num_checkpoints,
        "cpu_checkpointing": checkpoint_in_cpu,
        "synchronize_checkpoint_boundary": synchronize,
        "profile": profile,
    }
    options = {**_config.lookup(config, "activation_checkpointing", {})}
    options.update((key, value) for key, value in given.items() if value is not None)
    _is_configured = True
    _for_next_engine.clear()
    _for_next_engine.update(options)
    for engine in _sharding.engines.values():
        for key, value in options.items():
            if (engine._setting(f"activation_checkpointing.{key}") or None) != (value or None):
                logger.warning(
                    "warning: %s does not reach an engine that exists; set it in that engine's config", key
                )


def is_configured() -> bool:
    return _is_configured or any(
        engine._setting("activation_checkpointing") for engine in _sharding.engines.values()
    )


def reset() -> None:
    """Does nothing, because the engine reuses its buffers by itself."""


def _take_options() -> dict[str, Any]:
    options = dict(_for_next_engine)
    _for_next_engine.clear()
    return options


__getattr__ = refuse_other_names(__name__)
