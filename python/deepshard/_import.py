"""Turns a checkpoint of DeepSpeed's into one of deepshard's."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _C, _state_codec
from ._checkpoints import HEADER
from ._deepspeed_checkpoint import DeepSpeedCheckpoint, load_safely

# DeepSpeed stores the script's client state beside these entries of its own.
_KEYS_OF_DEEPSPEED = {
    "module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "shared_params",
    "frozen_param_fragments", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names",
    "skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config",
    "ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info",
}  # fmt: skip
# Transformers' Trainer keeps these beside the folder of the tag.
_FILES_OF_TRAINER = ("scheduler.pt", "rng_state*.pth", "trainer_state.json")


def import_checkpoint(source: Path, output: Path) -> list[str]:
    """Returns the lines to print. `source` is a tag's folder, or has the file `latest`."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise _C.Error(f"{output} exists, and is not an empty folder; name another")
    folder = _folder_of_tag(source)
    lines: list[str] = []
    try:
        saved = DeepSpeedCheckpoint(folder)
        tensors, family, counters = saved.tensors(), saved.family(), saved.counters()
        groups = saved.learning_rates()
    except (KeyError, IndexError, AttributeError, TypeError) as error:
        raise _C.Error(
            f"{folder} is not laid out as the known versions of DeepSpeed write it ({error!r}); load it and "
            "save it again with a recent DeepSpeed"
        ) from error
    client_state = {key: value for key, value in saved.state.items() if key not in _KEYS_OF_DEEPSPEED}
    extra_state = {
        name.rpartition(".")[0]: value
        for name, value in saved.state["module"].items()
        if name.endswith("_extra_state") and not isinstance(value, Tensor)
    }
    text, state = _state_codec.encode(
        {
            "client_state": _storable(client_state, "client state", lines),
            "extra_state": _storable(extra_state, "extra state", lines),
            "param_groups": groups,
            "scheduler": None,
        }
    )
    is_of_trainer = (folder.parent / "trainer_state.json").is_file()
    target = output / folder.name if is_of_trainer else output
    written = _C.import_tensors(os.fsencode(target), tensors, family, counters, HEADER + text, state)
    if is_of_trainer:
        (output / "latest").write_bytes(os.fsencode(folder.name))
        _copy_files_of_trainer(folder.parent, output, len(groups))
    what = f"step {counters['step']} of {folder}, with the state of {family}"
    return [*lines, f"imported {what}, to {os.fsdecode(written)}"]


def _copy_files_of_trainer(source: Path, output: Path, groups: int) -> None:
    for pattern in _FILES_OF_TRAINER:
        for file in source.glob(pattern):
            shutil.copyfile(file, output / file.name)
    # With an adapter, the Trainer's group without weight decay is empty. DeepSpeed removes it, but here it
    # stays, and the scheduler needs an entry for it.
    scheduler = output / "scheduler.pt"
    if groups == 1 and scheduler.exists() and (source / "adapter_config.json").exists():
        state = load_safely(scheduler)
        torch.save(
            {key: value * 2 if isinstance(value, list) else value for key, value in state.items()}, scheduler
        )


def _folder_of_tag(source: Path) -> Path:
    folder = source
    if (source / "latest").is_file():
        folder = (
            source / (source / "latest").read_text(encoding="utf-8-sig", errors="surrogateescape").strip()
        )
    elif tags := sorted({file.parent.name for file in source.glob("*/*model_states.pt")}):
        raise _C.Error(
            f"{source} has no file named latest; name one of its tags, such as {source / tags[-1]}"
        )
    if not folder.is_dir():
        raise _C.Error(f"there is no folder {folder}; name the one that was passed to save_checkpoint")
    return folder


def _storable(state: dict[str, Any], what: str, lines: list[str]) -> dict[str, Any]:
    kept = {}
    for key, value in state.items():
        try:
            _state_codec.encode(value)
            kept[key] = value
        except (TypeError, ValueError):
            lines.append(f"warning: the {what} {key!r} is left out, because only pickle could restore it")
    return kept
