"""`initialize`, and the command-line arguments that it reads."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn, optim
from torch.utils.data import Dataset

from . import _C, _config, comm
from ._unsupported import refuse
from .pipe import PipelineEngine, PipelineModule
from .runtime.dataloader import DeepSpeedDataLoader
from .runtime.engine import DeepSpeedEngine


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: optim.Optimizer | Callable[..., optim.Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: _config.ConfigLike | None = None,
    mesh_param: Any = None,
    config_params: _config.ConfigLike | None = None,
) -> tuple[DeepSpeedEngine, Any, DeepSpeedDataLoader | None, Any]:
    """Collective. Returns the engine, its optimizer, a loader of `training_data`, and its scheduler.

    `optimizer` and `lr_scheduler` replace those of the config. Each may be a function that makes one, from
    the parameters and from the optimizer. With no optimizer at all, the engine is for inference.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"initialize needs a torch.nn.Module as its model, but got {type(model).__name__}")
    if mpu is not None or mesh_param is not None:
        refuse("initialize(mpu=...)" if mpu is not None else "initialize(mesh_param=...)")
    configs = [
        item for item in (config, config_params, getattr(args, "deepspeed_config", None)) if item is not None
    ]
    if not configs or any(other != configs[0] for other in configs):
        raise _C.Error(
            f"initialize needs one config, but got {len(configs)}; pass either config= or "
            "--deepspeed_config in args"
        )
    comm.init_distributed(distributed_port=distributed_port)
    if hasattr(args, "local_rank"):
        args.local_rank = comm.get_local_rank()
    kind = PipelineEngine if isinstance(model, PipelineModule) else DeepSpeedEngine
    engine = kind(model, configs[0], optimizer, model_parameters, lr_scheduler)
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds --deepspeed and --deepspeed_config, and returns the parser."""
    group = parser.add_argument_group("deepshard")
    group.add_argument(
        "--deepspeed", action="store_true", help="a flag for the script; the engine does not read it"
    )
    group.add_argument("--deepspeed_config", help="the path of a ds_config.json")
    return parser
