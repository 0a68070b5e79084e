"""Connects a `torch.optim` optimizer to the engine.

Its `param_groups` stay the source of the hyperparameters.
"""

import collections
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim

from . import _C
from ._client_optimizer import ClientOptimizerFactory
from ._unsupported import refuse

_TYPES = _C.OptimizerType
_ADAM_KEYS = ("betas", "eps", "bias_correction", "decoupled_weight_decay")
# The hyperparameters of each fused optimizer besides `lr` and `weight_decay`, named as in PyTorch.
_KEYS = {
    _TYPES.adam: _ADAM_KEYS,
    _TYPES.adamw: ("betas", "eps", "bias_correction"),
    _TYPES.sgd: ("momentum", "dampening", "nesterov"),
    _TYPES.adagrad: ("eps", "lr_decay", "initial_accumulator_value"),
    _TYPES.lion: ("betas",),
    _TYPES.lamb: ("betas", "eps", "bias_correction", "min_coeff", "max_coeff", "eps_inside_sqrt"),
    _TYPES.muon: ("momentum", "ns_method", "betas", "eps", "decoupled_weight_decay"),
}
_NOT_FUSED = ("amsgrad", "maximize", "differentiable")

# The classes whose arithmetic the fused kernels repeat. A subclass may have changed it.
FUSED_CLASSES: dict[type, _C.OptimizerType] = {
    optim.Adam: _TYPES.adam,
    optim.AdamW: _TYPES.adam,
    optim.SGD: _TYPES.sgd,
    optim.Adagrad: _TYPES.adagrad,
}


class FusedOptimizer(optim.Optimizer):
    """Holds the hyperparameters of an optimizer that only the engine's kernels implement."""

    def __init__(self, params: Iterable[Any], kind: _C.OptimizerType, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self.kind = kind

    def step(self, closure: Any = None) -> NoReturn:
        refuse(f"{type(self).__name__} outside an engine", "pass it to initialize")


def optimizer_of_config(params: list[Any], options: _C.OptimizerOptions, model: nn.Module) -> FusedOptimizer:
    keys = ("lr", "weight_decay", *_KEYS[options.type])
    if options.type == _TYPES.muon:
        params = _split_for_muon(params, options, model) or params
    return FusedOptimizer(params, options.type, {key: getattr(options, key) for key in keys})


def _split_for_muon(
    params: list[Any], options: _C.OptimizerOptions, model: nn.Module
) -> list[dict[str, Any]]:
    """As in DeepSpeed, each group becomes one of matrices and one of the other parameters."""
    matrices = {id(param) for name, param in model.named_parameters() if _C.suits_muon(name, param.dim())}
    halves = []
    for group in params if isinstance(params[0], dict) else [{"params": params}]:
        members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        for use_muon, lr in ((True, options.lr), (False, options.adam_lr)):
            if half := [param for param in members if (id(param) in matrices) == use_muon]:
                halves.append({"lr": lr, **group, "params": half, "use_muon": use_muon})
    return halves


class _StateInEngine(dict[Any, Any]):
    """Takes the place of `optimizer.state`, in which a lookup would silently find nothing."""

    def __missing__(self, param: Any, default: Any = None) -> NoReturn:
        raise _C.Error(
            "the engine has this optimizer's state; read it with utils.safe_get_full_optimizer_state"
        )

    get = __missing__


class _NoModuleHooks(nn.Module):
    """Takes the place of `optimizer.parameter_offload`, where DeepSpeed keeps stage 3's module hooks.

    TRL removes those while it generates from gathered parameters. Here there are none to remove.
    """

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []

    @property
    def module(self) -> nn.Module:
        return self

    def ds_external_parameters(self) -> list[tuple[str, Tensor]]:
        return []

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass


class OptimizerAdapter:
    """Answers the engine's questions about an optimizer, which may be None for inference."""

    def __init__(self, optimizer: optim.Optimizer | None, model: nn.Module) -> None:
        self.optimizer = optimizer
        self._model = weakref.proxy(model)  # the engine in C++ holds this object
        self._kind = _fused_kind(optimizer) if optimizer is not None else None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._group_count = len(self.groups)
        self.has_stepped = False
        self.factory: ClientOptimizerFactory | None = None
        if optimizer is not None:
            _require_no_state(optimizer)
            self.factory = ClientOptimizerFactory(optimizer, model) if self._kind is None else None
        held = self._held_params()
        # PyTorch would compute their gradients and never use them.
        self.left_out = [
            param for param in model.parameters() if param.requires_grad and id(param) not in held
        ]

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer is not None else []

    def param_groups(self) -> list[tuple[list[Tensor], _C.OptimizerOptions]]:
        return [(group["params"], self._options_of(group)) for group in self.groups]

    def follow_added_groups(self) -> None:
        """Lets the parameters of a group from `add_param_group` train, if the engine had frozen them."""
        if len(self.groups) == self._group_count:
            return
        if self.factory is not None:
            refuse(f"add_param_group on {type(self.optimizer).__name__}", "add the group before initialize")
        held = self._held_params()
        self._group_count = len(self.groups)
        for param in self.left_out:
            param.requires_grad_(id(param) in held)
        self.left_out = [param for param in self.left_out if id(param) not in held]

    def take_over(self) -> None:
        """The engine has the gradients and the state, so these calls would silently do nothing."""
        if self.optimizer is None:
            return
        self._hooks = [
            self.optimizer.register_step_pre_hook(_refusal("step", "engine.step")),
            self.optimizer.register_state_dict_pre_hook(_refusal("state_dict", "engine.save_checkpoint")),
            self.optimizer.register_load_state_dict_pre_hook(
                _refusal("load_state_dict", "engine.load_checkpoint")
            ),
        ]
        self.optimizer.state = _StateInEngine()
        # These are read by schedulers, by accelerate and by TRL.
        vars(self.optimizer).update(_opt_called=True, overflow=False, parameter_offload=_NoModuleHooks())

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._hooks and self.optimizer is not None and not self.has_stepped:
            self.optimizer.state = collections.defaultdict(dict)
        for param in self.left_out:
            param.requires_grad_(True)

    def _held_params(self) -> set[int]:
        known = {id(param) for param in self._model.parameters()}
        for index, group in enumerate(self.groups):
            for param in group["params"]:
                if id(param) not in known:
                    raise _C.Error(
                        f"group {index} of the optimizer has a tensor of shape {list(param.shape)} that is "
                        "not one of the model's parameters, so it would not train; register it in the "
                        "model, and create the optimizer after the model's last change"
                    )
        return {id(param) for group in self.groups for param in group["params"]}

    def _options_of(self, group: dict[str, Any]) -> _C.OptimizerOptions:
        options = _C.OptimizerOptions()
        options.lr = float(group.get("lr") or 0)
        if self._kind is None:
            return options
        for key in _NOT_FUSED:
            if group.get(key):
                refuse(f"turning {key} on after initialize", "create the optimizer with it")
        options.type = self._kind
        for key in ("weight_decay", *_KEYS[self._kind]):
            if key in group:
                setattr(options, key, group[key])
        return options


def _fused_kind(optimizer: optim.Optimizer) -> _C.OptimizerType | None:
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if isinstance(optimizer, FusedOptimizer):
        return optimizer.kind
    if has_hooks or any(group.get(key) for group in optimizer.param_groups for key in _NOT_FUSED):
        return None
    return FUSED_CLASSES.get(type(optimizer))


def _require_no_state(optimizer: optim.Optimizer) -> None:
    """Adagrad creates its state at once, but counts no step yet."""
    has_state = any(state and float(state.get("step", 1)) != 0 for state in optimizer.state.values())
    if has_state or isinstance(optimizer.state, _StateInEngine):
        raise _C.Error(
            "the optimizer has taken steps or loaded a state, which the engine would lose; pass a new one, "
            "and resume with engine.load_checkpoint"
        )


def _refusal(method: str, replacement: str) -> Any:
    def hook(*_: Any) -> NoReturn:
        raise _C.Error(
            f"the engine has this optimizer's gradients and state; call {replacement} instead of its {method}"
        )

    return hook
