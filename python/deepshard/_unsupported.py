"""The error for the parts of DeepSpeed that deepshard does not have."""

from collections.abc import Callable
from typing import NoReturn

_WHERE = "docs/reference/python-api.md lists what it has"


class UnsupportedError(NotImplementedError):
    """The script uses a part of DeepSpeed that deepshard does not have."""


class _UnsupportedNameError(UnsupportedError, AttributeError):
    """`hasattr` needs an AttributeError."""


def refuse(what: str, way_out: str = _WHERE) -> NoReturn:
    raise UnsupportedError(f"deepshard does not support {what}; {way_out}")


def refuse_name(name: str) -> NoReturn:
    raise _UnsupportedNameError(f"deepshard does not have {name}; {_WHERE}")


def refuse_other_names(module: str) -> Callable[[str], NoReturn]:
    """Returns a module's `__getattr__`."""
    return lambda name: refuse_name(f"{module.replace('deepshard', 'deepspeed', 1)}.{name}")
