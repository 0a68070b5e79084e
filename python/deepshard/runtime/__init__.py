"""The modules that other libraries import by their paths in DeepSpeed."""

from .._unsupported import refuse_other_names
from . import activation_checkpointing, dataloader, engine, lr_schedules, zero

__all__ = ["activation_checkpointing", "dataloader", "engine", "lr_schedules", "zero"]
__getattr__ = refuse_other_names(__name__)
