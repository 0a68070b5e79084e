"""DeepSpeed's other path to `checkpointing`."""

from .. import checkpointing
from .._unsupported import refuse_other_names

__all__ = ["checkpointing"]
__getattr__ = refuse_other_names(__name__)
