"""The names that Transformers and training scripts import from this path of DeepSpeed's."""

from collections.abc import Callable
from typing import Any

import torch

from ..._unsupported import refuse_other_names
from ...accelerator import get_accelerator
from ...zero import GatheredParameters, Init, ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "get_accelerator"]

_orig_torch_arange = torch.arange


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Any], *args: Any, **kwargs: Any
) -> Callable[..., Any]:
    """Transformers replaces this to keep zero.Init from changing dtypes, which deepshard's never does."""
    return fn


__getattr__ = refuse_other_names(__name__)
