"""Stores Python values as JSON and tensors, so that loading them never runs pickle."""

import argparse
import collections
import json
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_DEPTH = 64

_SEQUENCES: dict[str, type] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_MAPPINGS: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": lambda items: collections.Counter(dict(items)),
    "Namespace": lambda items: argparse.Namespace(**dict(items)),
}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "bytes": bytes.fromhex,
    "complex": complex,
    "Path": pathlib.Path,
    "device": torch.device,
    "dtype": lambda name: {
        str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
    }[name],
}


def encode(value: Any, name: str = "state") -> tuple[str, dict[str, Tensor]]:
    """Raises TypeError, and names the entry, for a value that only pickle could restore."""
    tensors: dict[str, Tensor] = {}
    return json.dumps(_encode(value, tensors, name, 0)), tensors


def decode(text: str, tensors: dict[str, Tensor]) -> Any:
    return _decode(json.loads(text), tensors)


def _encode(value: Any, tensors: dict[str, Tensor], path: str, depth: int) -> Any:
    """Every JSON list is [kind, content, ...], so no value of the application's can pass for another."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{path[:80]}... is nested more than {MAX_DEPTH} deep, or contains itself")
    kind = type(value).__name__
    numpy = sys.modules.get("numpy")
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
        key = str(len(tensors))
        tensors[key] = (
            torch.view_as_real(value.detach().resolve_conj()) if value.is_complex() else value.detach()
        )
        return ["complex tensor" if value.is_complex() else "tensor", key]
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcUS":
        key = str(len(tensors))
        tensors[key] = torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
        return ["array", key, value.dtype.str, list(value.shape), isinstance(value, numpy.generic)]
    if kind in _SEQUENCES:
        return [kind, [_encode(item, tensors, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]]
    if isinstance(value, dict | argparse.Namespace) and kind in _MAPPINGS:
        items = (value if isinstance(value, dict) else vars(value)).items()
        return [
            kind,
            [[_encode(part, tensors, f"{path}[{item[0]!r}]", depth + 1) for part in item] for item in items],
        ]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, complex | pathlib.Path | torch.device | torch.dtype):
        return ["Path" if isinstance(value, pathlib.Path) else kind, str(value)]
    raise TypeError(
        f"{path} is a {kind}, which a checkpoint could restore only with pickle; store numbers, strings, "
        "dense tensors, arrays and containers of those, such as its state_dict()"
    )


def _decode(encoded: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, content, *details = encoded
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([_decode(item, tensors) for item in content])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]([(_decode(key, tensors), _decode(value, tensors)) for key, value in content])
    if kind in _TEXTS:
        return _TEXTS[kind](content)
    tensor = tensors[content].clone()
    if kind == "array":
        import numpy

        dtype, shape, is_scalar = details
        array = numpy.frombuffer(tensor.numpy().tobytes(), dtype).reshape(shape).copy()
        return array[()] if is_scalar else array
    return torch.view_as_complex(tensor) if kind == "complex tensor" else tensor
