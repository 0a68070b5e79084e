"""Gives Transformers' causal language models a loss that makes no fp32 copies of the logits."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import _C

# If a later Transformers gives its loss another setting, the model keeps that loss.
_KNOWN_PARAMETERS = {
    "ForCausalLMLoss": "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs",
    "fixed_cross_entropy": "source target num_items_in_batch ignore_index kwargs",
}


def _transformers_loss() -> Callable[..., Tensor] | None:
    losses = sys.modules.get("transformers.loss.loss_utils")
    for name, known in _KNOWN_PARAMETERS.items():
        function: Any = getattr(losses, name, None)
        if getattr(function, "__module__", None) != "transformers.loss.loss_utils":
            return None
        if hasattr(function, "__wrapped__") or list(inspect.signature(function).parameters) != known.split():
            return None
    return getattr(losses, "ForCausalLMLoss", None)


def has_default_loss(module: nn.Module) -> bool:
    """Whether the module takes its loss from Transformers' table, and finds the causal one there."""
    if not hasattr(module, "lm_head") or "_loss_function" in vars(module):
        return False
    if not getattr(getattr(type(module), "forward", None), "__module__", "").startswith(
        "transformers.models."
    ):
        return False
    table = getattr(sys.modules.get("transformers.loss.loss_utils"), "LOSS_MAPPING", {})
    loss = table.get(getattr(module, "loss_type", ""), table.get("ForCausalLM"))
    return loss is not None and loss is _transformers_loss() and hasattr(type(module), "loss_function")


@contextlib.contextmanager
def replacing(module: nn.Module) -> Iterator[None]:
    """The model has this loss only during the call, so that a copy or a pickle of it is unchanged."""
    # A `forward` from elsewhere might call the loss in a checkpointed region, whose recomputation would not
    # find the replacement.
    if "forward" in vars(module) or not has_default_loss(module):
        yield
        return
    vars(module)["_loss_function"] = _FusedLoss(_transformers_loss())
    try:
        yield
    finally:
        del vars(module)["_loss_function"]


def summed(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the sum of the cross-entropies of the targets that are not -100."""
    total = _C.sum_of_cross_entropies(logits, targets, -100)
    if total is not None:
        return total
    return nn.functional.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), reduction="sum")


class _FusedLoss:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if not torch.compiler.is_compiling() and type(logits) is Tensor and logits.size(-1) == vocab_size:
            targets = shift_labels
            if targets is None:
                targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
            total = _C.sum_of_cross_entropies(logits, targets, ignore_index)
            if total is not None and num_items_in_batch is not None:
                return total / num_items_in_batch
            # The mean of no tokens is NaN, but must have a gradient of 0.
            if total is not None and (count := (targets != ignore_index).sum()) > 0:
                return total / count
        return self._original(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )
