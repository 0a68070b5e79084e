"""Adagrad under DeepSpeed's name. Outside an engine, it is PyTorch's."""

from collections.abc import Iterable
from typing import Any

from torch import optim

from .. import _C
from .._optimizer import FUSED_CLASSES
from .._unsupported import refuse_other_names

__all__ = ["DeepSpeedCPUAdagrad"]


class DeepSpeedCPUAdagrad(optim.Adagrad):
    def __init__(
        self, model_params: Iterable[Any], lr: float = 1e-2, eps: float = 1e-10, weight_decay: float = 0.0
    ) -> None:
        super().__init__(model_params, lr, eps=eps, weight_decay=weight_decay)


FUSED_CLASSES[DeepSpeedCPUAdagrad] = _C.OptimizerType.adagrad
__getattr__ = refuse_other_names(__name__)
