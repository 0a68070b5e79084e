"""The scheduler that `initialize` returns for the config's `scheduler` block."""

from typing import Any

from torch import optim

from .. import _C
from .._unsupported import refuse_other_names

__all__ = ["VALID_LR_SCHEDULES", "ConfigScheduler"]

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]


class ConfigScheduler:
    """Writes the schedule's values into the optimizer's groups, which keep the ratios of their first rates.

    Its position is the engine's count of steps, so a script that also calls `step` does not advance it twice.
    """

    def __init__(self, optimizer: optim.Optimizer, resolution: _C.Resolution, engine: _C.Engine) -> None:
        self.optimizer = optimizer
        self._resolution = resolution
        self._engine = engine
        self._start = 0
        self.step()

    @property
    def last_batch_iteration(self) -> int:
        return self._engine.counters.position - self._start - 1

    def step(self) -> None:
        groups = self.optimizer.param_groups
        first_lrs = [group.setdefault("initial_lr", float(group["lr"])) for group in groups]
        base_lrs: dict[bool | None, float] = {}  # Muon's two kinds of group follow the schedule separately
        for group, first_lr in zip(groups, first_lrs):
            base_lr = base_lrs.setdefault(group.get("use_muon"), first_lr)
            lr, betas = self._resolution.scheduled(self.last_batch_iteration + 2, base_lr)
            group["lr"] = lr * (first_lr / base_lr if base_lr else 1)
            if betas is not None and "betas" in group:
                group["betas"] = betas

    def restart(self) -> None:
        """Makes the next optimizer step the first of the schedule."""
        self.load_state_dict({"start": self._engine.counters.position})

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = state["start"]
        self.step()


__getattr__ = refuse_other_names(__name__)
