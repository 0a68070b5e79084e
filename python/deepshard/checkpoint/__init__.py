"""DeepSpeed's helpers for `torch.save`. Activation checkpointing is in `deepshard.checkpointing`."""

from .._unsupported import refuse_other_names
from . import utils

__all__ = ["utils"]
__getattr__ = refuse_other_names(__name__)
