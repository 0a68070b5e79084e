"""Runs an optimizer that has no fused kernel on this rank's shards of the parameters."""

import collections
import copy
from typing import Any

import torch
from torch import Tensor, nn, optim

from . import _state_codec

# The engine's trial must move the parameters, even if a warm-up starts from a learning rate of 0.
_TRIAL_LR = 1e-2


class ClientOptimizerFactory:
    """Makes copies of the application's optimizer, each for other tensors. The engine asks for several."""

    def __init__(self, optimizer: optim.Optimizer, model: nn.Module) -> None:
        self.original = optimizer
        self._names = {id(param): name for name, param in model.named_parameters()}
        # It is copied now, before the engine adds its hooks. A scheduler's wrapper of `step` steps the
        # original.
        self._attributes = {
            name: copy.copy(value) if isinstance(value, dict | list) else value
            for name, value in vars(optimizer).items()
            if name not in ("state", "param_groups", "step")
        }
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
        vars(optimizer).update(self._attributes, state=collections.defaultdict(dict))
        optimizer.param_groups = [
            {**hyperparameters(group), "params": tensors}
            for group, tensors in zip(self.original.param_groups, tensors_by_group)
        ]
        # An optimizer such as Adagrad creates its state in its constructor.
        for group, tensors in zip(self.original.param_groups, tensors_by_group):
            initial = self._initial_state.get(id(group), {})
            for tensor in tensors if initial else []:
                optimizer.state[tensor] = {
                    key: value.clone() if key == "step" else torch.full_like(tensor, value.item())
                    for key, value in initial.items()
                }
        return optimizer

    def _probe(self) -> tuple[str, Any]:
        """Takes a step on a small matrix.

        If all state is shaped like that, any number of ranks can load it.
        """
        self._initial_state = {
            id(group): {key: torch.as_tensor(value).flatten()[0].clone() for key, value in state.items()}
            for group in self.original.param_groups
            if group["params"] and (state := self.original.state.get(group["params"][0]))
        }
        groups = self.original.param_groups
        tensors = [
            [torch.ones([2, 3, 4, 5, 6][: param.dim()]) for param in group["params"][:1]] for group in groups
        ]
        for tensor in (tensor for group in tensors for tensor in group):
            tensor.requires_grad_().grad = torch.ones_like(tensor)
        optimizer = self.copy_for(tensors)
        with torch.random.fork_rng(devices=[]):
            optimizer.step()
        first_step = None
        for tensor, state in optimizer.state.items():
            first_step = state.get("step", first_step)
            for key, value in state.items():
                is_moment = isinstance(value, Tensor) and (value.shape, value.dtype) == (
                    tensor.shape,
                    tensor.dtype,
                )
                if key != "step" and not (is_moment and tensor.dim() > 0 and key.isidentifier()):
                    return "", None
        kind = type(self.original)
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
        return _state_codec.encode(
            {"class": type(self._optimizer).__name__, "state": self._optimizer.state_dict()}
        )

    def load_archive(self, text: str, tensors: dict[str, Tensor]) -> None:
        saved = _state_codec.decode(text, tensors)
        if saved["class"] != (name := type(self._optimizer).__name__):
            raise ValueError(f"the checkpoint has the state of {saved['class']}, which {name} cannot use")
        self._optimizer.load_state_dict(saved["state"])


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
