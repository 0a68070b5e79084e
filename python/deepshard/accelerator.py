"""DeepSpeed's `get_accelerator`, which gives CPUs and GPUs one interface."""

import functools
import os
from pathlib import Path
from typing import Any

import torch

from . import _C
from ._unsupported import refuse, refuse_name, refuse_other_names

__all__ = ["Accelerator", "get_accelerator"]


class Accelerator:
    """The kind of device that this process trains on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_gpu = name == "cuda"

    def __getattr__(self, name: str) -> Any:
        refuse_name(f"get_accelerator().{name}")

    def is_available(self) -> bool:
        return True

    def device_name(self, device_index: int | str | None = None) -> str:
        return f"cuda:{device_index}" if self._is_gpu and device_index is not None else self._name

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def current_device(self) -> int | str:
        """Returns a value that can be passed to `Tensor.to`."""
        return torch.cuda.current_device() if self._is_gpu else "cpu"

    def set_device(self, device_index: int) -> None:
        if self._is_gpu:
            torch.cuda.set_device(device_index)

    def device_count(self) -> int:
        """Returns the number of GPUs, or on CPUs the number of this host's ranks."""
        return torch.cuda.device_count() if self._is_gpu else int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def communication_backend_name(self) -> str:
        return "nccl" if self._is_gpu else "gloo"

    def synchronize(self, device_index: int | None = None) -> None:
        if self._is_gpu:
            torch.cuda.synchronize(device_index)

    def empty_cache(self) -> None:
        if self._is_gpu:
            torch.cuda.empty_cache()

    def memory_allocated(self, device_index: int | None = None) -> int:
        """On CPUs, this and `max_memory_allocated` count the bytes of the whole process."""
        return torch.cuda.memory_allocated(device_index) if self._is_gpu else _process_bytes("VmRSS")

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return torch.cuda.max_memory_allocated(device_index) if self._is_gpu else _process_bytes("VmHWM")

    def manual_seed(self, seed: int) -> None:
        (torch.cuda.manual_seed if self._is_gpu else torch.manual_seed)(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.cuda.manual_seed_all if self._is_gpu else torch.manual_seed)(seed)

    def is_bf16_supported(self) -> bool:
        return not self._is_gpu or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    @property
    def Stream(self) -> type | None:
        return torch.cuda.Stream if self._is_gpu else None


def _process_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


@functools.cache
def get_accelerator() -> Accelerator:
    """Returns the GPU's interface if PyTorch sees one, unless DS_ACCELERATOR is "cpu"."""
    name = os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.is_available() else "cpu")
    if name not in ("cpu", "cuda"):
        refuse(f"DS_ACCELERATOR={name}", "set it to cpu or cuda")
    if name == "cuda" and not _C.has_accelerator():
        raise _C.Error(
            "this deepshard was built without CUDA; reinstall it with nvcc on PATH, or set "
            "DS_ACCELERATOR=cpu to train on the CPU"
        )
    return Accelerator(name)


__getattr__ = refuse_other_names(__name__)
