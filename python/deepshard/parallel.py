"""The layers and collectives for sequence and expert parallelism in a model of your own."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import _C
from ._experts import Routing, routing_of, set_routing

__all__ = ["MixtureOfExperts", "gather", "scatter", "sum", "ulysses_attention"]


class MixtureOfExperts(nn.Module):
    """A mixture of SwiGLU experts with top-k routing, as in Mixtral. It drops no token.

    `initialize` divides the experts as the config's `expert_parallel` says. The engine adds the balancing
    loss, times `aux_loss_coef`, to the loss of each optimizer step.
    """

    def __init__(
        self,
        width: int,
        inner: int,
        experts: int,
        top_k: int = 2,
        normalize: bool = True,
        aux_loss_coef: float = 0.01,
    ) -> None:
        super().__init__()
        self.gate = nn.Linear(width, experts, bias=False)
        self.experts = nn.Module()
        for name, shape in {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}.items():
            bound = shape[1] ** -0.5
            self.experts.register_parameter(
                name, nn.Parameter(torch.empty(experts, *shape).uniform_(-bound, bound))
            )
        set_routing(self.experts, Routing(experts, top_k, normalize, aux_loss_coef))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is [..., width]. Tokens whose element of `mask` is 0 do not count towards the load."""
        tokens = x.reshape(-1, x.size(-1))
        routing = routing_of(self.experts)
        assert routing is not None
        return routing.run(self.experts, tokens, self.gate(tokens), mask).view(x.shape)


def ulysses_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    group: _C.Group,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """Collective. Computes attention over samples whose tokens the ranks have split into equal parts.

    Every tensor is [rows, tokens, heads, size]. The arguments and the result have this rank's tokens and all
    heads. `attend` gets and returns all tokens and some of the heads.
    """
    return _C.ulysses_attention(queries, keys, values, group, attend)


def scatter(replicated: Tensor, group: _C.Group, dim: int = -1) -> Tensor:
    """Returns this rank's equal part of the dimension."""
    return _C.scatter(replicated, group, dim)


def gather(local: Tensor, group: _C.Group, dim: int = -1) -> Tensor:
    """Collective. Concatenates the ranks' tensors. Gradients flow back through it."""
    return _C.gather(local, group, dim)


def sum(local: Tensor, group: _C.Group) -> Tensor:
    """Collective. Adds up the ranks' tensors. Gradients flow back through it."""
    return _C.sum(local, group)
