"""Divides a model's experts among the ranks, and joins them again."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import _C, _sharding
from ._unsupported import refuse
from ._world import fail_together

_ATTRIBUTE = "_routing_of_deepshard"  # python/csrc/parallel.cpp reads it
_BLOCKS_OF_TRANSFORMERS = ("MixtralSparseMoeBlock", "Qwen3MoeSparseMoeBlock")


class Routing:
    """Belongs to a module whose parameters, `gate_up_proj` and `down_proj`, are stacks of experts."""

    def __init__(self, experts: int, top_k: int, normalize: bool, aux_loss_coef: float) -> None:
        self.settings = (experts, top_k, normalize, aux_loss_coef)
        self.native = _C.Experts(*self.settings)
        self.mask: Tensor | None = None  # for a block of Transformers, which is not passed one

    def __reduce__(self) -> tuple[Any, ...]:
        if self.native.group.size > 1:
            refuse("copying a model whose experts are divided", "copy it before initialize")
        return Routing, self.settings

    def run(self, stacks: Any, tokens: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor:
        return self.native.run(tokens, logits, mask, stacks.gate_up_proj, stacks.down_proj)


def routing_of(module: nn.Module) -> Routing | None:
    return vars(module).get(_ATTRIBUTE)


def set_routing(module: nn.Module, routing: Routing) -> None:
    vars(module)[_ATTRIBUTE] = routing


def _stacks_of(model: nn.Module) -> Iterator[tuple[nn.Module, Routing]]:
    return ((module, routing) for module in model.modules() if (routing := routing_of(module)))


def groups_of_divided(model: nn.Module) -> dict[int, _C.Group]:
    """Returns the expert group of each parameter that is divided, by its `id`."""
    return {
        id(param): routing.native.group
        for module, routing in _stacks_of(model)
        for param in module.parameters()
        if routing.native.group.size > 1
    }


def set_token_mask(model: nn.Module, mask: Tensor | None) -> None:
    for _, routing in _stacks_of(model):
        routing.mask = mask


@contextlib.contextmanager
def dividing(model: nn.Module, setting: Callable[..., Any], world: _C.Group) -> Iterator[None]:
    """Collective. Leaves this rank with its share of each layer's experts, unless the block fails."""
    is_parallel = setting("expert_parallel.enabled", False)
    if is_parallel or setting("deepshard.router_aux_loss_coef") is not None:
        _adopt_blocks(model)
    if setting("deepshard.router_aux_loss_coef") and any(
        getattr(getattr(module, "config", None), "output_router_logits", False) for module in model.modules()
    ):
        refuse(
            "two balancing losses", "turn off output_router_logits, or remove deepshard.router_aux_loss_coef"
        )
    ranks = setting("expert_parallel.autoep_size", 1) if is_parallel else 1
    if ranks == 1:
        yield
        return
    with fail_together(world, "initialize: the experts"):
        for _, routing in _stacks_of(model):
            if routing.settings[0] % ranks != 0:
                raise _C.Error(
                    f"expert_parallel.autoep_size is {ranks}, but must divide the layer's "
                    f"{routing.settings[0]} experts"
                )
    stage = world.split(world.rank * max(1, setting("pipeline.stages", 1)) // world.size)
    holder = _sharding.current_sharded_init()
    params = [param for module, _ in _stacks_of(model) for param in module.parameters()]
    for param in params:
        if holder is not None:
            holder.restore(param)
        whole = param.detach().contiguous()
        stage.broadcast(whole, 0, "initialize: the experts' weights")
        param.data = whole.chunk(ranks)[world.rank % ranks].clone()
    try:
        yield
    except _C.Error:
        group = world.split(world.rank // ranks)
        for param in params:
            param.data = _C.gather(param.detach(), group, 0)
        raise
    for module, _ in _stacks_of(model):
        module.register_state_dict_post_hook(_hide_shares)


class DividedExperts(Tensor):
    """Stands for a stack of experts in a `state_dict`, which would otherwise save only some of them."""

    share: Tensor
    group: _C.Group

    @staticmethod
    def __new__(cls, share: Tensor, group: _C.Group) -> "DividedExperts":
        shape = (len(share) * group.size, *share.shape[1:])
        stack: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=share.dtype, device=share.device)
        stack.share, stack.group = share, group
        return stack

    def joined(self) -> Tensor:
        """Collective."""
        return _C.gather(self.share, self.group, 0)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse("divided experts in a state_dict", "call engine.save_16bit_model, or engine.destroy() first")

    def __reduce_ex__(self, _: Any) -> NoReturn:
        self.__torch_dispatch__()


def _hide_shares(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    routing = routing_of(module)
    assert routing is not None
    for name, param in module.named_parameters(prefix.rstrip(".")):
        if state[name] is not param:  # else the caller has asked for the parameters themselves
            state[name] = DividedExperts(state[name], routing.native.group)


def join(model: nn.Module) -> None:
    """Collective if the experts are divided. Undoes `dividing`."""
    for module, routing in list(_stacks_of(model)):
        if routing.native.group.size > 1:
            with torch.no_grad():
                for param in module.parameters():
                    param.data = _C.gather(param, routing.native.group, 0)
        set_routing(module, Routing(*routing.settings))
        for key in [key for key, hook in module._state_dict_hooks.items() if hook is _hide_shares]:
            del module._state_dict_hooks[key]
    for block in model.modules():
        if getattr(vars(block).get("forward"), "__func__", None) is _forward_of_block:
            del block.forward, vars(block.experts)[_ATTRIBUTE]
        for key, hook in list(block._forward_pre_hooks.items()):
            if hook is _note_padding:
                del block._forward_pre_hooks[key], block._forward_pre_hooks_with_kwargs[key]


def _adopt_blocks(model: nn.Module) -> None:
    """Makes the mixtures of Transformers run on the engine's experts, with the parameters that they have."""
    block: Any
    for block in model.modules():
        if type(block).__name__ not in _BLOCKS_OF_TRANSFORMERS:
            continue
        if {name for name, _ in block.experts.named_parameters()} != {"gate_up_proj", "down_proj"}:
            refuse("these experts' parameters", "use Transformers 5, and put no adapter on the experts")
        if "silu" not in type(block.experts.act_fn).__name__.lower():
            refuse("experts with another activation than SiLU", "remove expert_parallel from the config")
        normalize = getattr(block.gate, "norm_topk_prob", True)
        set_routing(block.experts, Routing(block.gate.num_experts, block.gate.top_k, normalize, 0))
        block.forward = types.MethodType(_forward_of_block, block)
    for module in model.modules():
        if type(module).__name__ in ("MixtralModel", "Qwen3MoeModel"):
            module.register_forward_pre_hook(_note_padding, with_kwargs=True)


def _note_padding(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Without a cache, a mask of two dimensions has an element for each token."""
    mask = kwargs.get("real_tokens", kwargs.get("attention_mask"))
    fits = isinstance(mask, Tensor) and mask.dim() == 2 and kwargs.get("past_key_values") is None
    set_token_mask(model, mask if fits else None)


def _forward_of_block(block: Any, hidden_states: Tensor) -> Tensor:
    if block.training and (noise := getattr(block, "jitter_noise", 0)) > 0:
        hidden_states = hidden_states * torch.empty_like(hidden_states).uniform_(1 - noise, 1 + noise)
    tokens = hidden_states.reshape(-1, hidden_states.size(-1))
    routing = routing_of(block.experts)
    assert routing is not None
    # A recomputation may come after another forward pass, but does not count towards the load.
    mask = routing.mask if routing.mask is not None and routing.mask.numel() == len(tokens) else None
    return routing.run(block.experts, tokens, block.gate(tokens)[0], mask).view(hidden_states.shape)
