"""PipelineModule, which divides a list of layers among the stages."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C, _world
from .._unsupported import refuse
from ..accelerator import get_accelerator

# The engine passes flat lists of tensors. A tuple's list ends with None, which tells (x,) from x.
Values = list[Tensor | None]


def flatten(value: Any, what: str) -> Values:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list) and all(item is None or isinstance(item, Tensor) for item in value):
        return [*value, None]
    raise TypeError(f"{what} must be a tensor or a flat tuple of tensors, but is {_describe(value)}")


def unflatten(values: Sequence[Tensor | None]) -> Any:
    return tuple(values[:-1]) if values[-1] is None else values[0]


def _describe(value: Any) -> str:
    parts = ", ".join(type(item).__name__ for item in value) if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}" + (f" of {parts}" if parts else "")


class LayerSpec:
    """Describes a layer, so that only the ranks of its stage keep it."""

    def __init__(self, typename: Callable[..., nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self, log: bool = False) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """Describes a layer whose module is shared by all layers with the same key.

    `forward_fn(module, inputs)` replaces the module's own forward.
    """

    def __init__(
        self,
        key: str,
        typename: Callable[..., nn.Module],
        *module_args: Any,
        forward_fn: Callable[..., Any] | None = None,
        tied_weight_attr: str | Sequence[str] | None = None,
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key, self.forward_fn = key, forward_fn


@dataclasses.dataclass
class Layer:
    """python/csrc/pipeline.cpp reads these."""

    name: str
    function: Callable[[Any], Any] | None  # None on the other stages
    module: nn.Module | None

    def run(self, values: Values) -> Values:
        assert self.function is not None
        return flatten(self.function(unflatten(values)), f"the result of layer {self.name}")


class PipelineModule(nn.Module):
    """Collective. A model whose layers each take the previous one's result: a tensor, or a tuple of tensors.

    The module keeps only the layers of this rank's stage. Every rank builds each LayerSpec in turn, so the
    initial weights are those of a plain model after the same seed, whatever the number of stages.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: Any = None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], Any] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Any = None,
        checkpointable_layers: Any = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        if topology is not None:
            refuse("PipelineModule(topology=...)", "pass num_stages")
        world = _world.world()
        if num_stages is None or num_stages < 1 or world.size % num_stages != 0:
            raise _C.Error(f"num_stages is {num_stages}, but must divide the number of ranks, {world.size}")
        self.num_stages, self.stage_id = num_stages, world.rank // (world.size // num_stages)
        self.activation_checkpoint_interval = activation_checkpoint_interval
        # A loss that is a module must not become part of the model, which has each tensor on one stage.
        self.loss_fn = loss_fn.__call__ if isinstance(loss_fn, nn.Module) else loss_fn
        if isinstance(loss_fn, nn.Module) and any(param.requires_grad for param in loss_fn.parameters()):
            raise _C.Error(
                "loss_fn has parameters, which every stage would hold; make it the last layer instead"
            )
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(get_accelerator().current_device_name())
        self.tied_modules = nn.ModuleDict()
        self._device = torch.device(get_accelerator().current_device_name())
        self._label_count = 0
        self._specs = list(layers)
        self._seed = (
            (lambda index: (seed_fn or torch.manual_seed)(base_seed + index)) if seed_layers else None
        )
        _require_no_shared_parameters(self._specs)

        with torch.random.fork_rng(devices=[]):
            self._balance = _C.balance_by(self._costs(partition_method.lower()), num_stages)
        self.parts = [sum(self._balance[:stage]) for stage in range(num_stages + 1)]
        self._layers = list(self._build(range(*self.parts[self.stage_id : self.stage_id + 2])))
        del self._specs, self._seed

    def _name_of(self, index: int) -> str:
        """Layers that share a module have the same name."""
        spec = self._specs[index]
        if isinstance(spec, TiedLayerSpec):
            return f"tied_modules.{spec.key}"
        is_shared = isinstance(spec, nn.Module) and spec.state_dict()
        return str(next(i for i, other in enumerate(self._specs) if other is spec) if is_shared else index)

    def _make(self, index: int) -> Any:
        spec = self._specs[index]
        if self._seed is not None:
            self._seed(index)
        if not isinstance(spec, LayerSpec) and not callable(spec):
            raise TypeError(f"layer {index} is a {type(spec).__name__}, but must be a LayerSpec or callable")
        return spec.build() if isinstance(spec, LayerSpec) else spec

    def _costs(self, method: str) -> list[float]:
        if method == "uniform" or self.num_stages == 1:
            return [1] * len(self._specs)
        if method == "parameters":
            built = (self._make(index) for index in range(len(self._specs)))
            return [
                sum(p.numel() for p in layer.parameters() if p.requires_grad)
                if isinstance(layer, nn.Module)
                else 0
                for layer in built
            ]
        if not method.startswith("type:"):
            refuse(f'partition_method="{method}"', 'choose "parameters", "uniform" or "type:" and a pattern')
        kinds = (spec.typename if isinstance(spec, LayerSpec) else spec for spec in self._specs)
        names = (getattr(kind, "__name__", type(kind).__name__) for kind in kinds)
        return [1 if re.search(method.removeprefix("type:"), name, re.IGNORECASE) else 0 for name in names]

    def _build(self, local: range) -> Iterator[Layer]:
        names = [self._name_of(index) for index in range(len(self._specs))]
        kept: dict[str, Any] = {}
        for index, (name, spec) in enumerate(zip(names, self._specs)):
            if names.index(name) == index:
                made = self._make(index)
                if names.count(name) > 1:
                    _take_values_of_rank_0(made)
                if name in names[local.start : local.stop]:
                    kept[name] = self._register(name, made)
            layer = kept[name] if index in local else None
            call = _call_of(spec, layer) if layer is not None else None
            yield Layer(name, call, layer if isinstance(layer, nn.Module) else None)

    def _register(self, name: str, layer: Any) -> Any:
        if isinstance(layer, nn.Module):
            parent, _, own_name = name.rpartition(".")
            self.get_submodule(parent).add_module(own_name, layer.to(self._device))
        return layer

    def forward(self, inputs: Any) -> Any:
        """Runs this rank's layers."""
        for layer in self._layers:
            inputs = layer.function(inputs) if layer.function is not None else inputs
        return inputs

    def _loss(self, values: Values) -> Values:
        """The engine passes the last layer's results, and then the labels."""
        outputs, labels = values[: -self._label_count], values[-self._label_count :]
        loss = (
            unflatten(outputs)
            if self.loss_fn is None
            else self.loss_fn(unflatten(outputs), unflatten(labels))
        )
        return flatten(loss, "the loss")


def _call_of(spec: Any, layer: Any) -> Callable[[Any], Any]:
    forward_fn = spec.forward_fn if isinstance(spec, TiedLayerSpec) else None
    return layer if forward_fn is None else lambda inputs: forward_fn(layer, inputs)


def _take_values_of_rank_0(module: nn.Module) -> None:
    """The copies of a tied layer must start equal, even if the ranks have different seeds."""
    for tensor in (*module.parameters(), *module.buffers()):
        values = tensor.detach().cpu().contiguous()
        _world.world().broadcast(values, 0, "the first values of a tied layer")
        tensor.data.copy_(values)


def _require_no_shared_parameters(specs: list[Any]) -> None:
    """Two stages would train their copies of such a parameter separately."""
    owners: dict[int, int] = {}
    for index, spec in enumerate(specs):
        for param in spec.parameters() if isinstance(spec, nn.Module) else ():
            if specs[first := owners.setdefault(id(param), index)] is not spec and param.requires_grad:
                raise _C.Error(f"layers {first} and {index} share a parameter; tie them with TiedLayerSpec")
