"""Sends a plain `loss.backward()` to the engine whose model has computed the loss.

The model's outputs get a subclass of Tensor, which results inherit for as long as they are part of the graph.
The subclass changes only what differentiates, so nothing in PyTorch itself has to be patched.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from . import _C
from ._unsupported import refuse


class Differentiator(Protocol):
    def backward(self, loss: Tensor, retain_graph: bool = False) -> Any: ...
    def _run_in_forward_pass(self, function: Callable[[], Any]) -> Any: ...


Engines = frozenset[weakref.ref[Differentiator]]

# These look at the exact class, or would store it.
_NEED_PLAIN_CLASS = (Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__)
_DEEPEST_OUTPUT = 6


class EngineOutput(Tensor):
    """A tensor that depends on the models of `engines`."""

    engines: ClassVar[Engines] = frozenset()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        engines = frozenset().union(*(kind.engines for kind in types if issubclass(kind, EngineOutput)))
        alive = [engine for reference in engines if (engine := reference()) is not None]
        is_outermost = alive and not in_backward_pass()
        if is_outermost and func is Tensor.backward:
            return _backward(alive, args[:1], kwargs.pop("gradient", None), **kwargs)
        if is_outermost and func is torch.autograd.backward:
            return _backward(alive, args[0], kwargs.pop("grad_tensors", None), **kwargs)

        # Another subclass must get its turn, so for that our own tensors become plain ones.
        has_others = not all(kind is Tensor or issubclass(kind, EngineOutput) for kind in types)
        needs_plain = has_others or func in _NEED_PLAIN_CLASS
        with _as_plain_tensors((args, kwargs)) if needs_plain else torch._C.DisableTorchFunctionSubclass():
            if is_outermost and func is torch.autograd.grad:
                result = alive[0]._run_in_forward_pass(lambda: func(*args, **kwargs))
            else:
                result = func(*args, **kwargs)
        # A custom autograd function runs without either kind of gradient, and its results join the graph
        # later.
        in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if is_outermost:
            mark(args[0] if func is Tensor.__setitem__ else result, engines, in_function)
        return result


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def mark(value: Any, engines: Engines, also_without_graph: bool = False) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        for tensor in _tensors_in(value, _DEEPEST_OUTPUT):
            kind = type(tensor)
            if (kind is Tensor or issubclass(kind, EngineOutput)) and (tensor.grad_fn or also_without_graph):
                tensor.__class__ = _class_for(engines | getattr(kind, "engines", frozenset()))


@functools.lru_cache(maxsize=64)
def _class_for(engines: Engines) -> type[EngineOutput]:
    return type("EngineOutput", (EngineOutput,), {"engines": engines})


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    """It also looks into objects such as dataclasses and distributions."""
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, torch.nn.Module | type):
        parts = value if isinstance(value, tuple | list | Mapping) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _tensors_in(part, depth - 1)


@contextlib.contextmanager
def _as_plain_tensors(value: Any) -> Iterator[None]:
    classes = [(tensor, type(tensor)) for tensor in _tensors_in(value, 3) if isinstance(tensor, EngineOutput)]
    for tensor, _ in classes:
        tensor.__class__ = Tensor
    try:
        yield
    finally:
        for tensor, kind in classes:
            tensor.__class__ = kind


def _backward(
    engines: list[Differentiator],
    roots: Any,
    gradients: Any,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    if len(engines) > 1:
        raise _C.Error(
            "the loss depends on the models of several engines, so loss.backward() is ambiguous; call "
            "engine.backward(loss) on the one that should learn from it"
        )
    if create_graph or inputs:
        refuse("backward with create_graph or inputs", "use torch.autograd.grad for those gradients")
    roots = [roots] if isinstance(roots, Tensor) else roots
    gradients = [gradients] * len(roots) if gradients is None or isinstance(gradients, Tensor) else gradients
    with torch.enable_grad(), torch._C.DisableTorchFunctionSubclass():
        if any(
            gradient is None and root.numel() != 1 for root, gradient in zip(roots, gradients, strict=True)
        ):
            raise RuntimeError("backward needs a gradient for a tensor that has more than one element")
        terms = [
            root.reshape(()) if gradient is None else (root * gradient.detach()).sum()
            for root, gradient in zip(roots, gradients)
        ]
        loss = sum(terms[1:], terms[0])
    engines[0].backward(loss, retain_graph=bool(retain_graph))
