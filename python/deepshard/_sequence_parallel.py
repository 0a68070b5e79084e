"""Splits the tokens of Transformers' causal language models among the ranks of a sequence group."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _C, _causal_lm_loss
from ._unsupported import refuse

# In these, attention is the only layer that mixes tokens, and it is told its window.
_MODEL_TYPES = (
    "gemma3_text", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3",
)  # fmt: skip
_ATTENTION = "deepshard_ulysses"
_IGNORED = -100


@dataclasses.dataclass
class _Split:
    """Transformers passes it on to each attention layer, also in a recomputation."""

    group: _C.Group
    lengths: list[list[int]]  # for each row: its examples, and its runs of padding


def causal_lms_of(model: nn.Module) -> list[Any]:
    """Returns the models of Transformers in `model`. Raises for one whose tokens cannot be split."""
    found = []
    module: Any
    for module in model.modules():
        if not hasattr(getattr(module, "config", None), "model_type") or not hasattr(module, "lm_head"):
            continue
        if not isinstance(vars(module).get("_modules", {}).get("lm_head"), nn.Module):
            continue  # a wrapper, which only passes attributes on
        config = module.config
        if config.model_type not in _MODEL_TYPES:
            refuse(
                f"sequence_parallel_size for a {config.model_type} model",
                f"remove the key, or use one of {', '.join(_MODEL_TYPES)}",
            )
        if any(kind in str(config.rope_parameters) for kind in ("'dynamic'", "'longrope'")):
            refuse("sequence_parallel_size with rotary embeddings that follow the length", "remove the key")
        found.append(module)
    return found


def install(models: list[Any], group: _C.Group, balances: bool) -> Callable[[], None]:
    """Returns the function that undoes it."""
    if not models:
        return lambda: None
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
    before = [(model, model.config._attn_implementation, vars(model).get("forward")) for model in models]
    for model in models:
        model.config._attn_implementation = _ATTENTION
        model.forward = _SplitForward(model, group, balances)

    def undo() -> None:
        for model, attention, forward in before:
            model.config._attn_implementation = attention
            del model.forward
            if forward is not None:
                model.forward = forward

    return undo


class _SplitForward:
    """Splits the calls that train. Any other call, such as those of `generate`, runs whole on each rank."""

    def __init__(self, model: Any, group: _C.Group, balances: bool) -> None:
        self._model, self._whole, self._group, self._balances = model, model.forward, group, balances
        functools.update_wrapper(self, self._whole, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(inspect.signature(self._whole).parameters, args), **kwargs)
        trains = self._model.training or torch.is_grad_enabled()
        has_targets = named.get("labels") is not None or named.get("shift_labels") is not None
        if not trains or not has_targets or self._is_plain_reference():
            return self._whole(*args, **kwargs)
        if named.get("input_ids") is None or named.get("past_key_values") is not None:
            refuse("sequence parallelism with inputs_embeds or a cache", "train on input_ids alone")
        if named.get("output_router_logits") or getattr(self._model.config, "output_router_logits", False):
            refuse(
                "output_router_logits with sequence parallelism",
                "turn it off, and set deepshard.router_aux_loss_coef in the config",
            )
        return self._run_split(named)

    def _is_plain_reference(self) -> bool:
        """`verify` compares with the undivided model, unless that would draw other random numbers, or count
        each token on every rank."""
        if not _C.in_reference_pass() or self._balances:
            return False
        rates = ("attention_dropout", "jitter_noise")
        return not any(
            module.p if isinstance(module, nn.Dropout) else any(getattr(module, rate, 0) for rate in rates)
            for module in self._model.modules()
        )

    def _run_split(self, named: dict[str, Any]) -> Any:
        ids, labels, targets = named["input_ids"], named.pop("labels", None), named.pop("shift_labels", None)
        if targets is None:
            targets = functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        _C.require_equal(torch.cat([ids, targets]), self._group, "the input of the model")
        count = named.pop("num_items_in_batch", None)
        mask, positions = named.get("attention_mask"), named.get("position_ids")
        padding = -ids.size(1) % self._group.size
        split = _Split(self._group, [[*row, padding] for row in _lengths_of(ids, mask, positions)])
        if positions is None:
            positions = torch.arange(ids.size(1), device=ids.device)

        def own(by_token: Tensor, fill: int = 0) -> Tensor:
            padded = functional.pad(by_token.expand_as(ids), (0, padding), value=fill)
            return padded.chunk(self._group.size, 1)[self._group.rank].contiguous()

        wants_dict = named.get("return_dict") is not False
        output = self._whole(
            **named
            | {
                "input_ids": own(ids),
                "position_ids": own(positions),
                # Transformers makes no mask of its own if it is given one of four dimensions.
                "attention_mask": ids.new_ones(len(ids), 1, 1, 1, dtype=torch.bool),
                "real_tokens": own(torch.ones_like(ids) if mask is None else mask),
                "use_cache": False,
                "return_dict": True,
                "sequence_split": split,
            }
        )
        total = _causal_lm_loss.summed(output.logits, own(targets, _IGNORED))
        loss = _C.sum(total, self._group) / ((targets != _IGNORED).sum() if count is None else count)
        return type(output)(loss=loss) if wants_dict else (loss,)


def _lengths_of(ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[list[int]]:
    """As in Transformers, positions that start again mark packed examples only if there is no mask."""
    if mask is not None and (mask.shape != ids.shape or mask.max() > 1):
        refuse("this attention_mask with sequence parallelism", "pass a 0 or a 1 for each token")
    if mask is not None:
        starts = mask[:, 1:] != mask[:, :-1]
        if ((mask[:, 1:] > mask[:, :-1]).sum(1) + mask[:, 0] > 1).any():
            refuse("padding between the tokens of a row", "pad only at its start or its end")
    elif positions is not None:
        starts = positions.expand_as(ids).diff() != 1
    else:
        return [[ids.size(1)]] * len(ids)
    bounds = ([0, *(row.nonzero().flatten() + 1).tolist(), ids.size(1)] for row in starts.cpu())
    return [[end - start for start, end in itertools.pairwise(row)] for row in bounds]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> Any:
    split: _Split | None = kwargs.get("sequence_split")
    if split is None:
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)

    def attend_example(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        window, visible = kwargs.get("sliding_window"), None
        if window is not None and window < q.size(1):
            visible = q.new_ones(q.size(1), q.size(1), dtype=torch.bool).tril().triu(1 - window)
        return functional.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            visible,
            kwargs.get("dropout", 0),
            is_causal=visible is None,
            scale=kwargs.get("scaling"),
            enable_gqa=k.size(2) != q.size(2),
        ).transpose(1, 2)

    def attend(*all_tokens: Tensor) -> Tensor:
        lengths = [length for row in split.lengths for length in row if length > 0]
        examples = zip(*(tensor.flatten(0, 1)[None].split(lengths, 1) for tensor in all_tokens))
        return torch.cat([attend_example(*example) for example in examples], 1).view(all_tokens[0].shape)

    queries, keys, values = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return _C.ulysses_attention(queries, keys, values, split.group, attend), None
