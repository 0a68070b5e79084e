"""Sends a plain `loss.backward()` to the engine whose model has computed the loss.

Autograd has no hook for the start of a pass. So from an engine's forward pass until its optimizer step, a
wrapper stands in for the function through which `torch.autograd` starts every pass. It leaves other graphs
alone.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _C
from ._unsupported import refuse

if TYPE_CHECKING:
    from .runtime.engine import DeepSpeedEngine

_DEEPEST_OUTPUT = 6

_watching: "weakref.WeakSet[DeepSpeedEngine]" = weakref.WeakSet()
_run_in_pytorch = torch.autograd._engine_run_backward


def watch(engine: "DeepSpeedEngine", outputs: Any) -> None:
    """It marks the outputs' nodes, since reentrant checkpointing may hide every parameter from the graph."""
    for tensor in _tensors_in(outputs, _DEEPEST_OUTPUT):
        if tensor.grad_fn is not None:
            tensor.grad_fn.metadata["deepshard engine"] = engine._key
    _watching.add(engine)
    torch.autograd._engine_run_backward = _run_backward


def stop_watching(engine: "DeepSpeedEngine") -> None:
    _watching.discard(engine)
    if not _watching:
        torch.autograd._engine_run_backward = _run_in_pytorch


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def _run_backward(
    roots: Sequence[Any],
    gradients: Sequence[Any],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def run_in_pytorch() -> Any:
        return _run_in_pytorch(roots, gradients, retain_graph, create_graph, inputs, *args, **kwargs)

    engines = [] if in_backward_pass() else _engines_behind(roots)
    if not engines:
        return run_in_pytorch()
    engine = engines[0]
    # Other gradients than the parameters' are PyTorch's business, but at stage 3 they need the weights too.
    if not kwargs["accumulate_grad"] or (inputs and engine._param_ids.isdisjoint(map(id, inputs))):
        return engine._passes.run(run_in_pytorch)
    if len(engines) > 1:
        raise _C.Error(
            "the loss depends on the models of several engines, so loss.backward() is ambiguous; call "
            "engine.backward(loss) on the one that should learn from it"
        )
    if create_graph or inputs:
        refuse("backward with create_graph, or with parameters as inputs", "use torch.autograd.grad")
    with torch.enable_grad():
        terms = [(root * gradient.detach()).sum() for root, gradient in zip(roots, gradients)]
        loss = sum(terms[1:], terms[0])
    engine.backward(loss, retain_graph)
    return ()


def _engines_behind(roots: Sequence[Any]) -> list["DeepSpeedEngine"]:
    """Returns the engines whose outputs or parameters are in the graph, oldest first."""
    unseen = list(_watching)
    found = []
    nodes = [root.grad_fn for root in roots if isinstance(root, Tensor) and root.grad_fn is not None]
    visited = set(nodes)
    while nodes and unseen:
        node = nodes.pop()
        key, leaf = node.metadata.get("deepshard engine"), getattr(node, "variable", None)
        for engine in [engine for engine in unseen if engine._key == key or id(leaf) in engine._param_ids]:
            unseen.remove(engine)
            found.append(engine)
        following = {earlier for earlier, _ in node.next_functions if earlier is not None} - visited
        visited |= following
        nodes += following
    return sorted(found, key=lambda engine: engine._key)


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    """It also looks into objects such as dataclasses and distributions."""
    if isinstance(value, Tensor):
        yield value
    elif depth > 0 and not isinstance(value, torch.nn.Module | type):
        parts = value if isinstance(value, tuple | list | Mapping) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _tensors_in(part, depth - 1)
