"""Lion under DeepSpeed's names. It works only inside an engine."""

from collections.abc import Iterable
from typing import Any

from .. import _C
from .._optimizer import FusedOptimizer
from .._unsupported import refuse_other_names

__all__ = ["DeepSpeedCPULion", "FusedLion"]


class FusedLion(FusedOptimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, _C.OptimizerType.lion, {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        )


DeepSpeedCPULion = FusedLion
__getattr__ = refuse_other_names(__name__)
