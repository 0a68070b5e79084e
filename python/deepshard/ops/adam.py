"""Adam under DeepSpeed's names. Outside an engine, both classes are PyTorch's Adam."""

from collections.abc import Iterable
from typing import Any

from torch import optim

from .. import _C
from .._optimizer import FUSED_CLASSES
from .._unsupported import refuse, refuse_other_names

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class FusedAdam(optim.Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode)
        self.defaults["bias_correction"] = bias_correction
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)

    def step(self, closure: Any = None) -> Any:
        if not all(group["bias_correction"] for group in self.param_groups):
            refuse(
                "bias_correction=False without the fused kernels",
                "pass the optimizer to initialize, without amsgrad",
            )
        return super().step(closure)


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


FUSED_CLASSES.update(dict.fromkeys((FusedAdam, DeepSpeedCPUAdam), _C.OptimizerType.adam))
__getattr__ = refuse_other_names(__name__)
