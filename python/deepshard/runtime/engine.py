"""The engine that `initialize` returns."""

import atexit
import contextlib
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim
from torch.utils.data import Dataset, DistributedSampler, IterableDataset

from .. import (
    _C,
    _checkpoints,
    _config,
    _experts,
    _plain_backward,
    _sequence_parallel,
    _setup,
    _sharding,
    _world,
    comm,
)
from .._client_optimizer import hyperparameters
from .._forward_pass import ForwardPasses
from .._logging import log_engine_line
from .._optimizer import OptimizerAdapter
from .._unsupported import refuse, refuse_other_names
from ..accelerator import get_accelerator
from ._config_accessors import ConfigAccessors
from .dataloader import DeepSpeedDataLoader
from .lr_schedules import ConfigScheduler

__all__ = ["DeepSpeedEngine"]


class DeepSpeedEngine(nn.Module, ConfigAccessors):
    """Trains `module` as a ds_config.json specifies. Attributes that it lacks are looked up in `module`.

    All ranks must make the same calls to `backward` and `step`, and to each method that is marked
    "Collective".
    """

    module: Any

    def __init__(
        self,
        model: nn.Module,
        config: _config.ConfigLike,
        optimizer: optim.Optimizer | Callable[..., optim.Optimizer] | None = None,
        model_parameters: Iterable[Any] | None = None,
        lr_scheduler: Any = None,
    ) -> None:
        super().__init__()
        world = _world.world()
        _world.require_same_ranks_in_accelerate(world)
        self.module = model
        self.training = model.training
        self.global_rank, self.world_size, self.local_rank = world.rank, world.size, comm.get_local_rank()
        self.device = torch.device(get_accelerator().current_device_name())
        with _world.fail_together(world, "initialize: the config"):
            source = _config.source_of(config)
            self.config = _config.as_dict(config, source)
            for key, value in self._overrides().items():
                source.set(f"{key}={json.dumps(value)}")
            # Without any optimizer the engine is for inference, and the config needs none.
            has_own = optimizer is not None or not _config.has_optimizer(self.config, source)
            _config.require_batch_size(self.config)
            resolution = source.resolve(world.size, has_own, lr_scheduler is not None)
            self._settings = json.loads(resolution.json)
            _setup.require_supported(model, self._setting)
            splits_tokens = self._setting("sequence_parallel_size", 1) > 1
            language_models = _sequence_parallel.causal_lms_of(model) if splits_tokens else []
        _setup.take_model(model, self.device)
        with _world.fail_together(world, "initialize: the optimizer"):
            self.optimizer: Any = _setup.make_optimizer(
                model, optimizer, model_parameters, None if has_own else resolution
            )
            self.lr_scheduler: Any = _setup.make_scheduler(lr_scheduler, self.optimizer)
            self._optimizer = OptimizerAdapter(self.optimizer, model)
        self._config_hyperparameters = (
            [] if has_own else [hyperparameters(group) for group in self._optimizer.groups]
        )

        with _experts.dividing(model, self._setting, world), _setup.freezing(self._optimizer, model):
            self._native = _C.Engine(
                model=model,
                is_pipeline=self.is_pipe_parallel,
                config=source,
                world=world,
                param_groups=self._optimizer.param_groups,
                make_optimizer=self._optimizer.factory,
                client_optimizer=has_own,
                client_schedule=lr_scheduler is not None,
                sharded_init=_sharding.current_sharded_init(),
                log=log_engine_line,
            )
        self._optimizer.take_over()
        if self.optimizer is not None and lr_scheduler is None and resolution.has_scheduler:
            self.lr_scheduler = ConfigScheduler(self.optimizer, resolution, self._native)
        self._passes = ForwardPasses(self)
        self.data_group, self.sequence_group = self._native.data_group, self._native.sequence_group
        self._join_tokens = _sequence_parallel.install(
            language_models, self.sequence_group, self._native.has_balancing_loss
        )
        self._param_ids = {id(param) for param in model.parameters()}
        self._never_trained = [param for param in model.parameters() if not param.requires_grad]
        self._boundary: bool | None = None
        self._may_step_without_backward = False
        self._last_update: _C.Update | None = None
        self._was_step_applied = False
        self.dp_world_size = self._native.data_group.size
        self.micro_steps = 0
        self.training_dataloader: DeepSpeedDataLoader | None = None
        self.collate_fn: Callable[..., Any] | None = None
        if self.zero_optimization_stage() == 3:
            _sharding.mark_as_zero_params(model.parameters())
        self._key = _sharding.add_engine(self)
        _close_at_exit(self._native, self)

    def _overrides(self) -> dict[str, Any]:
        """Returns the settings that the script has made outside the config, by dotted key."""
        return _setup.overrides_for(self.module, self.config)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = vars(self).get("_modules", {}).get("module")
            if not hasattr(module, name):
                raise AttributeError(
                    f"neither deepshard's engine nor its module has the attribute {name}"
                ) from None
            return getattr(module, name)

    # Training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._passes.run(self.module, *args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Accumulates the gradient of a loss in the engine's buffers, not in `.grad`.

        Unless `scale_wrt_gas` is False, the loss counts as divided by `gradient_accumulation_steps`. That is
        also what the call returns.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"backward needs the loss as a tensor, but got a {type(loss).__name__}")
        self._begin_backward()
        with torch.enable_grad():
            scaled = self._scaled(loss) if scale_wrt_gas else loss
            self._native.backward(scaled, retain_graph)
            self._end_backward()
            return scaled.detach()

    def verify(self, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Does `backward(function(*args, **kwargs))`, and returns the loss. It also runs the function as
        plain PyTorch would, and the optimizer step raises an error that names the first tensor that differs.

        Use it for all micro-batches of the first few steps.
        """
        self._begin_backward()
        losses: list[Tensor] = []

        def loss_of() -> Tensor:
            losses.append(function(*args, **kwargs))
            return self._scaled(losses[-1])

        with self._passes.running():
            self._native.verify(loss_of)
        self._end_backward()
        return losses[-1].detach()

    def measure_expert_load(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Collective. Runs `function(*args, **kwargs)` without gradients, to count the tokens of each expert.

        The balancing loss covers a whole optimizer step. So if that has several micro-batches, call this for
        each of them, in order, before the first `backward`.
        """
        with self._passes.running():
            self._native.measure_expert_load(lambda: function(*args, **kwargs))

    def _scaled(self, loss: Tensor) -> Tensor:
        steps = self.gradient_accumulation_steps()
        return loss if steps == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) / steps

    def _begin_backward(self) -> None:
        self._require_optimizer()
        self._follow_cleared_gradients()
        self._may_step_without_backward = False

    def _end_backward(self) -> None:
        # A script that sets the boundaries itself need not call `step` between them.
        if self._boundary is False:
            self._end_micro_batch()
            self._may_step_without_backward = True

    def _end_micro_batch(self) -> None:
        self._native.end_micro_batch()
        self.micro_steps += 1

    def _require_optimizer(self) -> None:
        if self.optimizer is None:
            raise _C.Error(
                'this engine has no optimizer; pass one to initialize, or add "optimizer" to the config'
            )

    def _follow_cleared_gradients(self) -> None:
        """The optimizer's or the model's `zero_grad` leaves a trace in the placeholders in `.grad`."""
        cleared = self._native.cleared_gradients()
        if cleared and all(cleared.values()):
            self.zero_grad()
        elif name := next((name for name, is_cleared in cleared.items() if is_cleared), None):
            raise _C.Error(
                f"the .grad of {name} was set to None, but the engine cannot drop the gradients of only "
                "some parameters; call requires_grad_(False) on those before the forward pass instead"
            )

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch.

        At a boundary, it clips the gradients, and steps the optimizer and the scheduler.
        """
        self._require_optimizer()
        self._follow_cleared_gradients()
        is_boundary = self.is_gradient_accumulation_boundary()
        has_backward = self._native.has_open_micro_batch
        if not has_backward and any(param.grad is not None for param in self.parameters()):
            raise _C.Error(
                "the engine has not seen this loss.backward(), because no forward pass of the model came "
                "before it; call engine.backward(loss) instead"
            )
        if has_backward or not self._may_step_without_backward:
            self._end_micro_batch()
        self._finish_step(self._native.step() if is_boundary else None, lr_kwargs)

    def _finish_step(self, update: _C.Update | None, lr_kwargs: dict[str, Any] | None = None) -> None:
        self._was_step_applied = update is not None and not update.skipped
        if update is None:
            return
        _plain_backward.stop_watching(self)
        self._last_update = update
        self._may_step_without_backward = False
        self._optimizer.has_stepped = True
        self._never_trained = [param for param in self._never_trained if not param.requires_grad]
        self.optimizer.overflow = update.skipped
        if self.lr_scheduler is not None and not update.skipped:
            self.lr_scheduler.step(**(lr_kwargs or {}))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients of a `backward` that no `step` has followed.

        It is never needed after `step`.
        """
        if self._native.has_open_micro_batch:
            if self._native.micro_batches > 0:
                raise _C.Error(
                    "zero_grad was called between backward and step, but the gradient is already part of "
                    "the sum of earlier micro-batches; to skip a micro-batch, skip its backward on all "
                    "ranks"
                )
            self._native.discard_gradients()
            self._may_step_without_backward = True
        self.module.zero_grad()

    def scale(self, loss: Tensor) -> Tensor:
        """Returns the loss itself, because `loss.backward()` applies fp16's loss scale too."""
        return loss

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Changes nothing. Stages 0 and 1 reduce the gradients only in a step's last micro-batch anyway."""
        yield

    def is_gradient_accumulation_boundary(self) -> bool:
        """Returns whether the next `step` is an optimizer step."""
        if self._boundary is not None:
            return self._boundary
        return self._native.micro_batches + 1 >= self.gradient_accumulation_steps()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decides whether `step` is an optimizer step, from now on. None lets the engine count again."""
        self._boundary = is_boundary

    def deepspeed_io(
        self,
        dataset: Dataset[Any],
        batch_size: int | None = None,
        *,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DeepSpeedDataLoader:
        """Returns a loader of this rank's share of the dataset, in micro-batches."""
        if isinstance(dataset, IterableDataset):
            refuse(
                "an IterableDataset as training_data", "divide it among the ranks in a DataLoader of your own"
            )
        group = self._native.data_group
        return DeepSpeedDataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            sampler=data_sampler or DistributedSampler(dataset, group.size, group.rank),
            collate_fn=collate_fn or self.collate_fn,
            num_workers=num_local_io_workers or 0,
            pin_memory=self.device.type == "cuda",
            drop_last=self._setting("dataloader_drop_last", False),
        )

    def compile(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("engine.compile", "apply torch.compile to the model before initialize")

    def destroy(self) -> None:
        """Frees the engine. At stage 3 it is collective, and leaves the model as `zero.Init` would.

        With expert parallelism it is collective too, and gives each rank all the experts.
        """
        # The other ranks may not have this exception, and so may not come. The engine has the only copy of
        # the weights, so it stays until the model goes.
        may_be_alone = sys.exc_info()[0] is not None and self.world_size > 1
        is_collective = self.zero_optimization_stage() == 3 or _experts.groups_of_divided(self.module)
        if not (may_be_alone and is_collective):
            self._close()

    def _close(self) -> None:
        if _sharding.engines.get(self._key) is not self:
            return
        with contextlib.nullcontext() if self._native.has_failed else _setup.keeping_parameters(self):
            del _sharding.engines[self._key]
            _plain_backward.stop_watching(self)
            self._passes.remove_wrappers()
            self._join_tokens()
            del self.data_group, self.sequence_group
            self._optimizer.release()
            self._native.close()

    # Checkpoints

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. Writes a checkpoint to `save_dir/tag`, and returns when it is complete."""
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        state = {} if client_state is None else client_state
        _checkpoints.save(self, Path(save_dir), name, state, save_latest, exclude_frozen_parameters)
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Collective. Loads a checkpoint, whatever layout wrote it, and returns its path and its client
        state.

        If `load_dir` holds no checkpoint, it returns (None, None).
        """
        if custom_load_fn is not None:
            refuse(
                "load_checkpoint(custom_load_fn=...)",
                "edit the weights afterwards, in zero.GatheredParameters",
            )
        name = None if tag is None else str(tag)
        return _checkpoints.load(
            self, Path(load_dir), name, load_optimizer_states, load_lr_scheduler_states, load_module_only
        )

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. Writes the module's whole `state_dict`, in the dtypes that it trains in."""
        state = self._consolidated_16bit_state_dict(exclude_frozen_parameters)
        _checkpoints.save_state_dict(self, Path(save_dir, save_filename), state)
        return True

    def _consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        return _checkpoints.consolidated_state_dict(self, exclude_frozen_parameters)

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """accelerate saves a model at stage 3 only if this is true, which is the default here."""
        return bool(self._setting("zero_optimization.stage3_gather_16bit_weights_on_model_save", True))

    # Accessors

    is_pipe_parallel = False

    @property
    def global_steps(self) -> int:
        """The number of optimizer steps, including the skipped ones."""
        return self._native.counters.step

    @property
    def skipped_steps(self) -> int:
        return self.global_steps - self._native.counters.applied

    @property
    def global_samples(self) -> int:
        return self._native.counters.samples

    def was_step_applied(self) -> bool:
        return self._was_step_applied

    def get_global_grad_norm(self) -> float | None:
        """Returns the norm of the last optimizer step's gradient, before clipping."""
        return None if self._last_update is None else self._last_update.grad_norm

    def get_expert_load(self) -> dict[str, list[int]]:
        """Returns how many tokens went to each expert in the last optimizer step, by the layer's name."""
        return {} if self._last_update is None else self._last_update.expert_load

    def get_aux_loss(self) -> float | None:
        """Returns the last optimizer step's balancing loss, times its coefficient."""
        return None if self._last_update is None else self._last_update.aux_loss

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._optimizer.groups]

    def loss_scale(self) -> float:
        return self._native.loss_scale


def _close_at_exit(native: _C.Engine, engine: DeepSpeedEngine) -> None:
    """The engine's logs must be written, and its threads ended, while the interpreter is still whole."""
    process = os.getpid()

    def close() -> None:
        if os.getpid() == process:  # a DataLoader's worker has only a copy
            native.close()

    atexit.register(weakref.finalize(engine, close))


__getattr__ = refuse_other_names(__name__)
