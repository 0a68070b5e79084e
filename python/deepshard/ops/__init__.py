"""DeepSpeed's optimizer classes. Inside an engine, they run on the fused kernels."""

from .._unsupported import refuse_other_names
from . import adagrad, adam, lion

__all__ = ["adagrad", "adam", "lion"]
__getattr__ = refuse_other_names(__name__)
