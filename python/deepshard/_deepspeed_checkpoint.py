"""Reads a checkpoint that DeepSpeed wrote at ZeRO stage 1, 2 or 3.

Each rank's file has flat tensors, one for each group of parameters. At stages 1 and 2, the ranks' tensors
laid end to end are the group's parameters laid end to end. At stage 3, a rank's tensor has an equal, padded
part of each parameter.
"""

import dataclasses
import functools
import math
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._C import Error

_USE_THE_WEIGHTS = "take its weights alone, with the zero_to_fp32.py beside it"
# The optimizers' families, by the names of their state in DeepSpeed and in deepshard.
_FAMILIES: list[tuple[str, dict[str, str]]] = [
    ("Adam", {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}),
    ("Lion", {"exp_avg": "exp_avg"}),
    ("Adagrad", {"sum": "sum"}),
    ("Adagrad", {"exp_avg_sq": "sum"}),
    ("SGD", {"momentum_buffer": "momentum_buffer"}),
    ("SGD", {}),
]


@dataclasses.dataclass
class SavedTensor:
    """python/csrc/import.cpp reads these."""

    names: list[str]
    shape: list[int]
    dtype: torch.dtype
    readers: dict[str, Callable[[], Tensor]]  # of the "value", and of each moment
    is_buffer: bool = False
    steps: int = 0

    @property
    def moments(self) -> list[str]:
        return [kind for kind in self.readers if kind != "value"]

    def read(self, kind: str) -> Tensor:
        return self.readers[kind]()


class ForeignObject:
    """Stands in for each class and function that a file names, so that none of them is imported or run."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_safely(file: Path) -> dict[str, Any]:
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        with torch.serialization.safe_globals([(ForeignObject, name) for name in foreign]):
            return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
    except (OSError, RuntimeError, ValueError, TypeError, EOFError, pickle.UnpicklingError) as error:
        reason = str(error).strip().splitlines() or [type(error).__name__]
        raise Error(f"{file} is damaged, or torch.load cannot read it safely: {reason[0]}") from error


def _files_by_rank(folder: Path, ending: str) -> list[Path]:
    pattern = re.compile(rf"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_{ending}_states\.pt")
    found = {int(match[1]): file for file in folder.iterdir() if (match := pattern.fullmatch(file.name))}
    if missing := set(range(len(found))) - found.keys():
        raise Error(
            f"{folder} lacks the {ending}_states.pt of rank {min(missing)}; copy all ranks' files into it"
        )
    return [found[rank] for rank in range(len(found))]


def _require_only_zero(folder: Path) -> None:
    for pattern, what in {
        "*mp_rank_01*": "tensor or pipeline parallelism",
        "layer_*model_states.pt": "a pipeline or expert parallelism",
        "*expert*states.pt": "expert parallelism",
        "expp_rank_*": "expert parallelism",
        "offloaded_tensors": "offload to NVMe",
    }.items():
        if any(folder.glob(pattern)):
            raise Error(
                f"{folder} was saved with {what}, which cannot be imported; save the model's weights from "
                "DeepSpeed, and start a new run from them"
            )


class DeepSpeedCheckpoint:
    """The files are mapped, and a tensor is put together only when it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        _require_only_zero(folder)
        single = folder / "mp_rank_00_model_states.pt"
        model_files = [single] if single.exists() else _files_by_rank(folder, "model")
        if not model_files:
            raise Error(f"{folder} has no model_states.pt, so it is not a checkpoint of DeepSpeed's")
        self._models = [load_safely(file) for file in model_files]
        self.state = self._models[0]
        self._ranks = [load_safely(file)["optimizer_state_dict"] for file in _files_by_rank(folder, "optim")]
        if not self._ranks and self.state.get("param_shapes") is None:
            raise Error(
                f"{folder} was saved at ZeRO stage 0, where the optimizer's state has no names; start a "
                f'new run from the weights under "module" in {model_files[0].name}'
            )
        counts = self._ranks[0]["partition_count"] if self._ranks else self.state["dp_world_size"]
        expected = max(counts) if isinstance(counts, list) else counts
        self._is_stage_3 = not single.exists()
        if len(self._ranks) != expected or (self._is_stage_3 and len(self._models) != expected):
            raise Error(
                f"{folder} was saved by {expected} ranks, but has the files of "
                f"{min(len(self._ranks), len(self._models)) if self._is_stage_3 else len(self._ranks)}; copy "
                "all ranks' files into it"
            )
        if "ds_zero_partition_groups" in self._ranks[0]:
            raise Error(f"{folder} was saved with expert parallelism, which cannot be imported")
        steps = {self._step_of(rank, 0) for rank in self._ranks}
        if len(steps) > 1 or len({model["global_steps"] for model in self._models}) > 1:
            raise Error(f"{folder} has ranks' files of different steps; copy all of them from one tag")

    def learning_rates(self) -> list[dict[str, float]]:
        """Returns each group's, which a scheduler outside the engine does not restore."""
        groups = self._optimizer_of(self._ranks[0])["param_groups"]
        return [{key: float(group[key]) for key in ("lr", "initial_lr") if key in group} for group in groups]

    def family(self) -> str:
        groups = self._optimizer_of(self._ranks[0])["param_groups"]
        if any("use_muon" in group for group in groups):
            return "Muon"
        return "Lamb" if any("max_coeff" in group for group in groups) else self._kind_of(0)[0]

    def counters(self) -> dict[str, float]:
        scaler = getattr(self._ranks[0].get("loss_scaler"), "state", {})
        is_dynamic = self._ranks[0].get("dynamic_loss_scale", False)
        return {
            "step": self.state["global_steps"],
            "applied": self.state["global_steps"] - self.state["skipped_steps"],
            "samples": self.state["global_samples"],
            "loss_scale": scaler["cur_scale"] if is_dynamic else 0,
            "scale_patience": scaler["cur_hysteresis"] if is_dynamic else 0,
            "scale_clean_steps": scaler["cur_iter"] - scaler["last_overflow_iter"] - 1 if is_dynamic else 0,
        }

    def tensors(self) -> list[SavedTensor]:
        found = {
            tensor.names[0]: tensor
            for group in range(len(self.state["param_shapes"]))
            for tensor in self._trained(group)
        }
        for name, shape in (self.state.get("frozen_param_shapes") or {}).items():
            parts = [model["frozen_param_fragments"][name].flatten() for model in self._models]
            value = self._range_reader(parts, 0, math.prod(shape))
            found[name] = SavedTensor([name], list(shape), parts[0].dtype, {"value": value})
        tied = self.state.get("shared_params") or {}
        for name, value in self.state["module"].items():
            if name in found or name in tied or not isinstance(value, Tensor):
                continue
            is_buffer = name in self.state["buffer_names"]
            if self._is_stage_3 and not is_buffer and value.numel() == 0:
                raise Error(f"{self.folder} has no values for {name}, which was neither trained nor frozen")
            found[name] = SavedTensor(
                [name], list(value.shape), value.dtype, {"value": value.detach}, is_buffer
            )
        for name, first in tied.items():
            if first in found and name not in found:
                found[first].names.append(name)
        return list(found.values())

    def _optimizer_of(self, rank: dict[str, Any]) -> dict[str, Any]:
        saved = rank["optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"]
        if isinstance(saved, dict):
            return saved
        # An elastic checkpoint has only a list of the groups' states.
        step = rank.get("base_optimizer_state_step")
        groups = [{"params": [index], "step": step} for index in range(len(saved))]
        return {"state": dict(enumerate(saved)), "param_groups": groups}

    def _state_of(self, rank: dict[str, Any], group: int) -> dict[str, Any]:
        return dict(self._optimizer_of(rank)["state"].get(group, {}))

    def _options_of(self, rank: dict[str, Any], group: int) -> dict[str, Any]:
        all_options = self._optimizer_of(rank)["param_groups"]
        return next((options for options in all_options if group in options["params"]), {})

    def _step_of(self, rank: dict[str, Any], group: int) -> int:
        """Returns 0 for an optimizer that does not count its steps."""
        return int(self._state_of(rank, group).get("step") or self._options_of(rank, group).get("step") or 0)

    def _kind_of(self, group: int) -> tuple[str, dict[str, str]]:
        state = self._state_of(self._ranks[0], group)
        names = {name for name, value in state.items() if name != "step" and isinstance(value, Tensor)}
        # DeepSpeedCPULion keeps a second moment that it never uses. Unlike Adam, it has no eps.
        options = self._options_of(self._ranks[0], group)
        if "betas" in options and "eps" not in options:
            names.discard("exp_avg_sq")
        for family, moments in _FAMILIES:
            if moments.keys() == names:
                return family, moments
        raise Error(
            f"{self.folder} has the state {', '.join(sorted(names))}, which no optimizer here has; "
            + _USE_THE_WEIGHTS
        )

    def _trained(self, group: int) -> Iterator[SavedTensor]:
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        flats = {"value": [rank[key][group] for rank in self._ranks]}
        for theirs, ours in self._kind_of(group)[1].items():
            flats[ours] = [self._state_of(rank, group).get(theirs, torch.empty(0)) for rank in self._ranks]
        options = self._options_of(self._ranks[0], group)
        steps = self._step_of(self._ranks[0], group) or int(self.counters()["applied"])
        shapes = self.state["param_shapes"][group]
        paddings = self._ranks[0].get("param_alignment_paddings")
        # At stages 1 and 2, a rank has Muon's momentum for the whole of each matrix that it has a part of.
        has_whole_momenta = options.get("use_muon") and not self._is_stage_3
        offset = 0
        for index, (name, shape) in enumerate(shapes.items()):
            size = math.prod(shape)
            part = -(-size // len(self._ranks))
            readers = {
                kind: self._range_reader([flat[offset : offset + part] for flat in parts], 0, size)
                if self._is_stage_3
                else self._range_reader(parts, offset, size)
                for kind, parts in flats.items()
                if kind == "value" or not has_whole_momenta
            }
            if has_whole_momenta and "momentum_buffer" in flats:
                readers["momentum_buffer"] = self._whole_momentum(group, name, flats["momentum_buffer"])
            yield SavedTensor([name], list(shape), flats["value"][0].dtype, readers, steps=steps)
            offset += part if self._is_stage_3 else size + (paddings[group][index] if paddings else 0)

    def _whole_momentum(self, group: int, name: str, momenta: list[Tensor]) -> Callable[[], Tensor]:
        sizes = {key: math.prod(shape) for key, shape in self.state["param_shapes"][group].items()}
        for rank, momentum in zip(self._ranks, momenta):
            held = [key for key in sizes if key in rank["param_slice_mappings"][group]]
            if name in held and sum(sizes[key] for key in held) == momentum.numel():
                offset = sum(sizes[key] for key in held[: held.index(name)])
                return self._range_reader([momentum], offset, sizes[name])
        raise Error(f"{self.folder} has Muon's momentum in a layout that is not known; {_USE_THE_WEIGHTS}")

    def _range_reader(self, parts: list[Tensor], first: int, size: int) -> Callable[[], Tensor]:
        """Returns a function that reads a range of the flat tensors laid end to end."""
        pieces = []
        for part in parts:
            pieces.append(part.detach()[max(first, 0) : max(first + size, 0)])
            first -= part.numel()
        if sum(piece.numel() for piece in pieces) != size:
            raise Error(f"{self.folder} is damaged: its ranks' tensors are shorter than the parameters")
        return functools.partial(torch.cat, pieces)
