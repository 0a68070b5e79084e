"""Hands a config, as a file or a dictionary, to the engine's reader."""

import json
import os
from collections.abc import Mapping
from typing import Any

from . import _C

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


def source_of(config: ConfigLike) -> _C.ConfigSource:
    if isinstance(config, Mapping):
        return _C.ConfigSource.from_text(json.dumps(config, indent=1, default=_as_json))
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"the config must be a path or a dictionary, not a {type(config).__name__}")
    return _C.ConfigSource.from_file(os.fsencode(config))


def as_dict(config: ConfigLike, source: _C.ConfigSource) -> dict[str, Any]:
    return config if isinstance(config, dict) else json.loads(source.parse())


def preview(source: _C.ConfigSource) -> dict[str, Any]:
    """Returns the config as the engine reads it, in the usual spelling and with its defaults.

    Only syntax errors are raised here. `initialize` reports the other faults.
    """
    source.parse()
    return dict(json.loads(source.preview()))


def has_optimizer(config: Mapping[str, Any], source: _C.ConfigSource) -> bool:
    """A faulty block, which `preview` leaves out, counts too, so that its error is reported."""
    return bool(config.get("optimizer")) or "optimizer" in preview(source)


def require_batch_size(config: Mapping[str, Any]) -> None:
    sizes = [config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")]
    if "auto" in sizes and all(size in ("auto", None) for size in sizes):
        raise _C.Error(
            'the batch size is "auto", which only the Trainer and accelerate fill in; give a number'
        )


def lookup(config: Mapping[str, Any], dotted_key: str, default: Any = None) -> Any:
    value: Any = config
    for key in dotted_key.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return default if value is None else value


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers
        return value.tolist()
    raise TypeError(f"the config holds {value!r}, which JSON cannot express; use a string or a number")
