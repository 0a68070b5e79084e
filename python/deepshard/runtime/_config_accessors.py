"""The methods by which a script reads its engine's config."""

from typing import Any

from .. import _config


class ConfigAccessors:
    _settings: dict[str, Any]  # the config, with every default filled in

    def _setting(self, dotted_key: str, default: Any = None) -> Any:
        return _config.lookup(self._settings, dotted_key, default)

    def train_batch_size(self) -> int:
        return int(self._setting("train_batch_size"))

    def train_micro_batch_size_per_gpu(self) -> int:
        return int(self._setting("train_micro_batch_size_per_gpu"))

    def gradient_accumulation_steps(self) -> int:
        return int(self._setting("gradient_accumulation_steps"))

    def get_batch_info(self) -> tuple[int, int, int]:
        return (
            self.train_batch_size(),
            self.train_micro_batch_size_per_gpu(),
            self.gradient_accumulation_steps(),
        )

    def gradient_clipping(self) -> float:
        return float(self._setting("gradient_clipping"))

    def steps_per_print(self) -> int | None:
        return self._setting("steps_per_print")

    def zero_optimization_stage(self) -> int:
        return int(self._setting("zero_optimization.stage", 0))

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def fp16_enabled(self) -> bool:
        return bool(self._setting("fp16.enabled"))

    def bfloat16_enabled(self) -> bool:
        return bool(self._setting("bf16.enabled"))
