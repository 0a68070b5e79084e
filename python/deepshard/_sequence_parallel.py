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
_LEAST_BLOCK = 256


@dataclasses.dataclass
class _Split:
    """Transformers passes it on to each attention layer, also in a recomputation."""

    group: _C.Group
    runs: list[tuple[int, bool]]  # of all rows in turn: the length, and whether it is an example or padding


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
        if not _causal_lm_loss.has_default_loss(self._model) or "ignore_index" in named:
            refuse(
                "sequence parallelism for a model with a forward or a loss of its own",
                "use the class of Transformers with its default loss, or remove sequence_parallel_size",
            )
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

    def _would_cache(self, named: dict[str, Any]) -> bool:
        wanted = self._model.config.use_cache if named.get("use_cache") is None else named["use_cache"]
        return bool(wanted) and not (self._model.training and self._model.is_gradient_checkpointing)

    def _run_split(self, named: dict[str, Any]) -> Any:
        ids, labels, targets = named["input_ids"], named.pop("labels", None), named.pop("shift_labels", None)
        if targets is None:
            targets = functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        _C.require_equal(torch.cat([ids, targets]), self._group, "the input of the model")
        count = named.pop("num_items_in_batch", None)
        mask, positions = named.get("attention_mask"), named.get("position_ids")
        padding = -ids.size(1) % self._group.size
        runs = [run for row in _runs_of(ids, mask, positions) for run in (*row, (padding, False)) if run[0]]
        if mask is not None and ((targets != _IGNORED) & (mask == 0) & (mask.cumsum(1) > 0)).any():
            refuse("labels on padding with sequence parallelism", "set them to -100")
        if sum(is_example for _, is_example in runs) > len(ids) and self._would_cache(named):
            refuse(
                "packed examples with a cache, in which Transformers lets them see each other",
                "pass use_cache=False",
            )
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
                "sequence_split": _Split(self._group, runs),
            }
        )
        total = _causal_lm_loss.summed(output.logits, own(targets, _IGNORED))
        loss = _C.sum(total, self._group) / ((targets != _IGNORED).sum() if count is None else count)
        return type(output)(loss=loss) if wants_dict else (loss,)


def _runs_of(ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[list[tuple[int, bool]]]:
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
        return [[(ids.size(1), True)]] * len(ids)
    bounds = ([0, *(row.nonzero().flatten() + 1).tolist(), ids.size(1)] for row in starts.cpu())
    real = torch.ones(ids.shape) if mask is None else mask.cpu()
    return [
        [(end - start, bool(real[index, start])) for start, end in itertools.pairwise(row)]
        for index, row in enumerate(bounds)
    ]


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, window: int | None, **options: Any) -> Tensor:
    """Takes one example, as [1, heads, tokens, size]. Its memory is linear in the length."""
    has_window = window is not None and window < q.size(2)
    if not q.is_cpu and (has_window or q.dtype == torch.float32):
        # The only fused kernel for these does not take grouped queries.
        k, v = (tensor.repeat_interleave(q.size(1) // tensor.size(1), 1) for tensor in (k, v))
    attend = functools.partial(
        functional.scaled_dot_product_attention, enable_gqa=k.size(1) != q.size(1), **options
    )
    if window is None or not has_window:
        return attend(q, k, v, is_causal=True)
    # A block of queries sees only its own keys and those of the block before.
    block = max(window, _LEAST_BLOCK)
    visible = q.new_ones(block, 2 * block, dtype=torch.bool).tril(block).triu(block + 1 - window)
    bias = q.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)
    queries, keys, values = (tensor.split(block, 2) for tensor in (q, k, v))
    results = []
    for index, own in enumerate(queries):
        seen = [torch.cat(parts[max(0, index - 1) : index + 1], 2) for parts in (keys, values)]
        end = block + own.size(2)
        results.append(attend(own, *seen, bias[: own.size(2), end - seen[0].size(2) : end]))
    return torch.cat(results, 2)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> Any:
    split: _Split | None = kwargs.get("sequence_split")
    if split is None:
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, query, key, value, mask, **kwargs)

    options = {"dropout_p": kwargs.get("dropout", 0), "scale": kwargs.get("scaling")}

    def attend(*all_tokens: Tensor) -> Tensor:
        lengths, are_examples = zip(*split.runs)
        parts = (tensor.flatten(0, 1)[None].transpose(1, 2).split(lengths, 2) for tensor in all_tokens)
        # Padding sees no key, as that at the start of a row does in Transformers.
        results = [
            _attend_causally(q, k, v, kwargs.get("sliding_window"), **options)
            if is_example
            else torch.zeros_like(q)
            for is_example, q, k, v in zip(are_examples, *parts)
        ]
        return torch.cat([result.transpose(1, 2) for result in results], 1).view(all_tokens[0].shape)

    queries, keys, values = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return _C.ulysses_attention(queries, keys, values, split.group, attend), None
