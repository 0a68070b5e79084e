"""The engine that `initialize` returns for a PipelineModule."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _C, _config
from .._unsupported import refuse
from ..runtime.dataloader import RepeatingLoader
from ..runtime.engine import DeepSpeedEngine
from .module import PipelineModule, Values, flatten, unflatten


@dataclasses.dataclass(frozen=True)
class Grid:
    """This rank's place among the stages and their data-parallel copies."""

    stage_id: int
    pipe_parallel_size: int
    data_parallel_id: int
    data_parallel_size: int

    def get_pipe_parallel_rank(self) -> int:
        return self.stage_id

    def get_pipe_parallel_world_size(self) -> int:
        return self.pipe_parallel_size

    def get_data_parallel_rank(self) -> int:
        return self.data_parallel_id

    def get_data_parallel_world_size(self) -> int:
        return self.data_parallel_size


class PipelineEngine(DeepSpeedEngine):
    """Trains a PipelineModule a batch at a time. Its iterators yield micro-batches as (inputs, labels)."""

    module: PipelineModule
    is_pipe_parallel = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_stages, self.stage_id = self.module.num_stages, self.module.stage_id
        self.micro_batches = self.gradient_accumulation_steps()
        self.grid = Grid(self.stage_id, self.num_stages, self._native.data_group.rank, self.dp_world_size)
        self._batches: Iterator[Any] | None = None

    def _overrides(self) -> dict[str, Any]:
        module = self.module
        own = {"pipeline.stages": module.num_stages, "deepshard.pipeline.balance": module._balance}
        for key, value in own.items():
            if _config.lookup(self.config, key, "auto") not in ("auto", value):
                raise _C.Error(
                    f"{key} in the config differs from the PipelineModule's, {value}; remove the key"
                )
        if module.activation_checkpoint_interval:
            own["pipeline.activation_checkpoint_interval"] = module.activation_checkpoint_interval
        return super()._overrides() | (
            own if module.num_stages > 1 else own | {"deepshard.pipeline.balance": None}
        )

    def is_first_stage(self) -> bool:
        return self.stage_id == 0

    def is_last_stage(self) -> bool:
        return self.stage_id == self.num_stages - 1

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        self._batches = iter(loader)

    def set_dataiterator(self, iterator: Iterator[Any]) -> None:
        self._batches = iterator

    def reset_activation_shape(self) -> None:
        """Does nothing, because shapes may change from one micro-batch to the next."""

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Collective. Takes one optimizer step on `gradient_accumulation_steps` micro-batches, and returns
        the loss.
        """
        return self._train(data_iter, verified=False)

    def verify_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Collective. Does `train_batch`, and compares it with plain training, as `verify` does."""
        return self._train(data_iter, verified=True)

    def verify_undivided(self, undivided: PipelineModule, batch: tuple[Any, Any] | None) -> None:
        """Collective. Compares one micro-batch's loss and gradients with those of the whole model.

        `undivided` has the same layers with `num_stages=1`, and its values are overwritten. Only the first
        and the last stage need `batch`.
        """
        if undivided.num_stages != 1:
            raise _C.Error(f"the undivided module has {undivided.num_stages} stages; pass num_stages=1")
        micro_batches = self._read(iter([batch]), 1)
        counts = self._native.world.gather_text(str(self.module._label_count), "verify: the labels")
        undivided._label_count = int(counts[-1])
        undivided.eval()
        with self._in_eval_mode():
            self._native.verify_undivided(undivided, micro_batches)

    @contextlib.contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        was_training = [(module, module.training) for module in self.module.modules()]
        self.module.eval()
        try:
            with self._passes.running():
                yield
        finally:
            for module, training in was_training:
                module.training = training

    def _train(self, data_iter: Iterator[Any] | None, verified: bool) -> Tensor:
        self._require_optimizer()
        if data_iter is not None:
            self._batches = data_iter
        elif self._batches is None and self.training_dataloader is not None:
            self._batches = RepeatingLoader(self.training_dataloader)
        self.module.train()
        with self._passes.running():
            update = self._native.train_batch(self._read(self._batches, self.micro_batches), verified)
        self.micro_steps += self.micro_batches
        self._finish_step(update)
        return torch.tensor(update.loss, device=self.device)

    def eval_batch(
        self,
        data_iter: Iterator[Any],
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Collective. Returns the mean loss over all ranks' micro-batches, in eval mode and without
        gradients.

        With `return_logits`, it returns the loss and the last micro-batch's outputs. Without `compute_loss`,
        it returns the list of all micro-batches' outputs. The outputs are None except on the last stage.
        """
        if compute_loss and reduce_output != "avg":
            refuse(
                f"eval_batch(reduce_output={reduce_output!r})", "pass compute_loss=False to get the outputs"
            )
        micro_batches = self._read(data_iter, num_micro_batches or self.micro_batches)
        with self._in_eval_mode():
            if not compute_loss:
                return [unflatten(values) for values in self._native.predict_batch(micro_batches)] or None
            loss = torch.tensor(self._native.eval_batch(micro_batches), device=self.device)
            outputs = self._native.predict_batch(micro_batches[-1:]) if return_logits else []
        return (loss, unflatten(outputs[0]) if outputs else None) if return_logits else loss

    def _read(self, batches: Iterator[Any] | None, count: int) -> list[tuple[Values, Values]]:
        """Only the first and the last stage read data."""
        if not self.is_first_stage() and not self.is_last_stage():
            return [([], [])] * count
        if batches is None:
            raise _C.Error("the pipeline has no data; pass an iterator, or pass training_data to initialize")
        micro_batches = []
        for _ in range(count):
            inputs, labels, *_ = next(batches)
            uses_labels = self.is_last_stage() and self.module.loss_fn is not None and labels is not None
            micro_batches.append(
                (
                    flatten(inputs, "a micro-batch's input") if self.is_first_stage() else [],
                    flatten(labels if uses_labels else (), "a micro-batch's label"),
                )
            )
        if len(counts := {len(labels) for _, labels in micro_batches}) > 1:
            raise _C.Error("the micro-batches of a batch must all have the same number of labels")
        self.module._label_count = counts.pop()
        return micro_batches

    def _refuse_single_pass(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _C.Error(
            "a pipeline has no separate forward, backward and step; call train_batch or eval_batch"
        )

    forward = backward = step = verify = _refuse_single_pass

    def _consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        if self.num_stages > 1:
            refuse("save_16bit_model for a pipeline", "call save_checkpoint, and then run deepshard export")
        return super()._consolidated_16bit_state_dict(exclude_frozen_parameters)
