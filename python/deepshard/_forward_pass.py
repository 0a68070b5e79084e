"""Runs every call of a model, or of one of its modules, inside the engine's forward pass."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from . import _causal_lm_loss, _plain_backward

if TYPE_CHECKING:
    from .runtime.engine import DeepSpeedEngine


class ForwardPasses:
    """Scripts call `model(x)`, `model.generate` or `model.encoder(x)` as freely as `engine(x)`.

    So each module that has parameters gets a wrapper, in the slot that `Module.compile` uses. Unlike a pair
    of hooks, that sees every exception, and `copy.deepcopy` and pickle leave it out.
    """

    def __init__(self, engine: "DeepSpeedEngine") -> None:
        self._native = engine._native
        self._optimizer = engine._optimizer
        self._engine = weakref.ref(engine)
        self._has_fp8 = engine._setting("deepshard.fp8.enabled", False)
        self._is_running = False
        # At stage 3 the engine has the only copy of the weights, so it must live as long as they are used.
        owner = engine if engine.zero_optimization_stage() == 3 else None
        self._wrapped = [
            module for module in engine.module.modules() if next(module.parameters(), None) is not None
        ]
        for module in self._wrapped:
            module._compiled_call_impl = _ModuleCall(self, module, owner)

    def remove_wrappers(self) -> None:
        for module in self._wrapped:
            if isinstance(wrapper := module._compiled_call_impl, _ModuleCall):
                module._compiled_call_impl = wrapper.compiled

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _plain_backward.in_backward_pass():
            if self._has_fp8:
                return self._native.recompute(functools.partial(function, *args, **kwargs))
            return function(*args, **kwargs)
        if self._is_running:
            return function(*args, **kwargs)
        with self.running():
            result = self._native.forward(functools.partial(function, *args, **kwargs))
        engine = self._engine()
        if engine is not None and engine.optimizer is not None and torch.is_grad_enabled():
            _plain_backward.watch(engine, result)
        return result

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Within it, the engine decides how the modules run, as it does in `verify` and in a pipeline."""
        self._optimizer.follow_added_groups()
        before, self._is_running = self._is_running, True
        try:
            yield
        finally:
            self._is_running = before


class _ModuleCall:
    """Its references are weak, so that dropping an engine frees it at once."""

    def __init__(self, passes: ForwardPasses, module: nn.Module, kept_alive: object) -> None:
        self._kept_alive = kept_alive
        self._passes = weakref.ref(passes)
        self._module = weakref.ref(module)
        self._is_causal_lm = _causal_lm_loss.has_default_loss(module)
        before = module._compiled_call_impl
        self.compiled: Callable[..., Any] | None = (
            before.compiled if isinstance(before, _ModuleCall) else before
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        passes, module = self._passes(), self._module()
        assert module is not None  # it is being called
        call = self.compiled or module._call_impl
        if passes is None:
            return call(*args, **kwargs)
        if not self._is_causal_lm or self.compiled or torch.compiler.is_compiling():
            return passes.run(call, *args, **kwargs)
        with _causal_lm_loss.replacing(module):
            return passes.run(call, *args, **kwargs)
