"""accelerate calls this before it saves a model."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._experts import DividedExperts
from .._unsupported import refuse_other_names

__all__ = ["clone_tensors_for_torch_save"]


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Returns a copy of `item` whose tensors have memory of their own. Tied tensors stay tied.

    It is collective if `item` has experts that the ranks have divided, and joins them.
    """
    copies: dict[Any, Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DividedExperts):
            return tensor.joined().to(device)
        is_dense = tensor.layout == torch.strided
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_dense else id(tensor)
        if key not in copies:
            copies[key] = tensor.detach().to(device, copy=True)
        return copies[key]

    return tree_map_only(Tensor, clone, item)


__getattr__ = refuse_other_names(__name__)
