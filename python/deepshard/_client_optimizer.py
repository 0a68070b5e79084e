"""Runs an optimizer that has no fused kernel on this rank's shards of the parameters."""

import collections
import copy
from typing import Any

import torch
from torch import Tensor, nn, optim

from . import _state_codec
from ._unsupported import refuse

# The engine's trial must move the parameters, even if a warm-up starts from a learning rate of 0.
_TRIAL_LR = 1e-2
_PROBE_SHAPE = (2, 3, 4, 2, 2, 2)
# It is small, so that even a tiny learning rate changes it.
_PROBE_VALUE = 2.0**-20


class ClientOptimizerFactory:
    """Makes copies of the application's optimizer, each for other tensors. The engine asks for several."""

    def __init__(self, optimizer: optim.Optimizer, model: nn.Module) -> None:
        self.original = optimizer
        self._names = {id(param): name for name, param in model.named_parameters()}
        # They are copied now, before the engine adds its hooks.
        self.attributes = _copied(_attributes_of(optimizer))
        if any(isinstance(value, optim.Optimizer) for value in self.attributes.values()):
            refuse(f"{type(optimizer).__name__}, which wraps another optimizer", "pass the inner one")
        # An optimizer such as Adagrad fills its state with a constant in its constructor.
        first_states = (
            optimizer.state.get(group["params"][0], {}) if group["params"] else {}
            for group in optimizer.param_groups
        )
        self._initial_states = [
            {key: torch.as_tensor(value).flatten()[0].clone() for key, value in state.items()}
            for state in first_states
        ]
        self.family, self.first_step = self._probe()

    def __call__(self, tensors: dict[str, Tensor]) -> "ClientOptimizer":
        names = [
            [self._names[id(param)] for param in group["params"]] for group in self.original.param_groups
        ]
        return ClientOptimizer(
            self, [[tensors[name] for name in group if name in tensors] for group in names]
        )

    def copy_for(self, tensors_by_group: list[list[Tensor]]) -> optim.Optimizer:
        optimizer = object.__new__(type(self.original))
        vars(optimizer).update(_copied(self.attributes), state=collections.defaultdict(dict), param_groups=[])
        for group, tensors, initial in zip(
            self.original.param_groups, tensors_by_group, self._initial_states
        ):
            optimizer.param_groups.append({**_copied(hyperparameters(group)), "params": tensors})
            for tensor in tensors if initial else []:
                optimizer.state[tensor] = {
                    key: value.clone() if key == "step" else torch.full_like(tensor, value.item())
                    for key, value in initial.items()
                }
        return optimizer

    def _probe(self) -> tuple[str, Any]:
        """Steps a copy on small tensors. Returns the optimizer's family, and its "step" if it counts steps.

        It has a family if all its state is shaped like the parameters, since any ranks can then load that.
        """
        groups = self.original.param_groups
        tensors = [
            [torch.ones(_PROBE_SHAPE[: param.dim()], device=param.device) for param in group["params"][:1]]
            for group in groups
        ]
        optimizer = self.copy_for(tensors)
        for group in optimizer.param_groups:
            group["lr"] = _TRIAL_LR if group.get("lr") == 0 else group.get("lr")
        before = repr((_attributes_of(optimizer), list(map(hyperparameters, optimizer.param_groups))))
        flat = [tensor.requires_grad_() for group in tensors for tensor in group]
        with torch.random.fork_rng(devices=[]):
            for _ in range(3):
                for tensor in flat:
                    tensor.data.fill_(_PROBE_VALUE)
                    tensor.grad = torch.ones_like(tensor)
                optimizer.step()
        kind = type(self.original)
        if flat and all(tensor.eq(_PROBE_VALUE).all() for tensor in flat):
            refuse(f"{kind.__name__}, whose step does not update the tensors in its param_groups")

        has_other_state = before != repr(
            (_attributes_of(optimizer), list(map(hyperparameters, optimizer.param_groups)))
        )
        entries = [
            (tensor, key, value) for tensor, state in optimizer.state.items() for key, value in state.items()
        ]
        if has_other_state or not all(
            key == "step" or _is_moment(tensor, key, value) for tensor, key, value in entries
        ):
            return "", None
        first_step = next((value for _, key, value in entries if key == "step"), None)
        return "Adam" if kind is optim.AdamW else kind.__name__, first_step


class ClientOptimizer:
    """One copy of the application's optimizer. python/csrc/client_optimizer.cpp calls its methods."""

    def __init__(self, factory: ClientOptimizerFactory, tensors_by_group: list[list[Tensor]]) -> None:
        self.family = factory.family
        self._factory = factory
        self._optimizer = factory.copy_for(tensors_by_group)
        self._followed = [hyperparameters(group) for group in factory.original.param_groups]

    def groups(self) -> list[tuple[list[Tensor], float]]:
        return [
            (group["params"], float(group.get("lr") or _TRIAL_LR)) for group in self._optimizer.param_groups
        ]

    def step(self, lrs: list[float]) -> None:
        originals = self._factory.original.param_groups
        for group, original, followed, lr in zip(
            self._optimizer.param_groups, originals, self._followed, lrs
        ):
            # Only the application's changes are copied, since an optimizer may keep state in its groups.
            for key, value in hyperparameters(original).items():
                if isinstance(value, Tensor) or value != followed.get(key):
                    group[key] = followed[key] = value
            if original.get("lr") is not None:
                group["lr"] = lr
        self._optimizer.step()

    def state_of(self, param: Tensor) -> tuple[int, dict[str, Tensor]]:
        state = dict(self._optimizer.state.get(param, {}))
        steps = int(state.pop("step", 1 if state else 0))
        return steps, state

    def load_state_of(self, param: Tensor, steps: int, moments: dict[str, Tensor]) -> None:
        self._optimizer.state.pop(param, None)
        first_step = self._factory.first_step
        if not moments and steps == 0:
            return
        state: dict[str, Any] = dict(moments)
        if first_step is not None:
            state["step"] = torch.full_like(first_step, steps) if isinstance(first_step, Tensor) else steps
        self._optimizer.state[param] = state

    def archive(self) -> tuple[str, dict[str, Tensor]]:
        first = self._factory.attributes
        changed = {
            name: value
            for name, value in _attributes_of(self._optimizer).items()
            if repr(value) != repr(first.get(name))
        }
        saved = {
            "class": type(self._optimizer).__name__,
            "state": self._optimizer.state_dict(),
            "attributes": changed,
        }
        return _state_codec.encode(saved, "the optimizer")

    def load_archive(self, text: str, tensors: dict[str, Tensor]) -> None:
        saved = _state_codec.decode(text, tensors)
        if saved["class"] != (name := type(self._optimizer).__name__):
            raise ValueError(f"the checkpoint has the state of {saved['class']}, which {name} cannot use")
        self._optimizer.load_state_dict(saved["state"])
        vars(self._optimizer).update(saved["attributes"])


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _attributes_of(optimizer: optim.Optimizer) -> dict[str, Any]:
    """An attribute `step` is a scheduler's wrapper, which would step the original."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups", "step")
    }


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    mutable = (dict, list, set, collections.deque)
    return {
        name: value.detach().clone()
        if isinstance(value, Tensor)
        else copy.copy(value)
        if isinstance(value, mutable)
        else value
        for name, value in values.items()
    }


def _is_moment(param: Tensor, key: str, value: Any) -> bool:
    is_alike = isinstance(value, Tensor) and (value.shape, value.dtype) == (param.shape, param.dtype)
    return is_alike and param.dim() > 0 and key.isidentifier() and key not in ("value", "master")
