"""Saves and loads an engine in DeepSpeed's layout: a folder for each tag, and the file `latest`.

The folder of a tag holds an ordinary checkpoint. What only Python knows is in that checkpoint's client state.
"""

import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _C, _experts, _state_codec
from ._client_optimizer import hyperparameters
from ._logging import logger
from ._world import fail_together
from .runtime.lr_schedules import ConfigScheduler
from .zero import GatheredParameters

if TYPE_CHECKING:
    from .runtime.engine import DeepSpeedEngine

# The text of a Python checkpoint starts with this line. A C++ program may have stored any text.
HEADER = "deepshard-python 1\n"
_SAMPLED_PER_PARAMETER = 1024


def save(
    engine: "DeepSpeedEngine", folder: Path, tag: str, state: Any, latest: bool, without_frozen: bool
) -> None:
    native, world = engine._native, engine._native.world
    if len(set(tags := world.gather_text(json.dumps(tag), "save_checkpoint: the tag"))) > 1:
        raise _C.Error(
            f"all ranks must save under the same tag, but they have {', '.join(sorted(set(tags)))}"
        )
    if tag != tag.strip() or "\n" in tag or tag in ("", ".", "..", "latest") or Path(tag).is_absolute():
        raise ValueError(f"{tag!r} cannot be a tag; choose the name of a folder, such as global_step100")
    with fail_together(world, "save_checkpoint: the client state"):
        _state_codec.encode(state, "client_state")  # so that an error names the script's own entry
        text, tensors = _state_codec.encode(_python_state(engine, state))
    if world.rank == 0 and (native.micro_batches > 0 or native.has_open_micro_batch):
        logger.warning(
            "warning: the checkpoint %s is that of step %d, without the gradients of the micro-batches "
            "since then",
            tag,
            engine.global_steps,
        )
    native.save(
        os.fsencode(folder / tag), HEADER + text, tensors, _identify_frozen(engine) if without_frozen else ""
    )
    with fail_together(world, "save_checkpoint: the file latest"):
        if latest and world.rank == 0:
            _replace(folder / "latest", lambda file: file.write(os.fsencode(tag)))


def _python_state(engine: "DeepSpeedEngine", client_state: Any) -> dict[str, Any]:
    groups = [hyperparameters(group) for group in engine._optimizer.groups]
    # The config decides its own optimizer's hyperparameters after a resume too, unless the script has changed
    # them.
    for group, first in zip(groups, engine._config_hyperparameters):
        for key in [key for key in group if key in first and group[key] == first[key]]:
            del group[key]
    scheduler = engine.lr_scheduler
    return {
        "client_state": client_state,
        "param_groups": groups,
        "scheduler": (type(scheduler).__name__, scheduler.state_dict())
        if hasattr(scheduler, "state_dict")
        else None,
        "extra_state": {
            name: module.get_extra_state() for name, module in _with_extra_state(engine.module).items()
        },
    }


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules()
    return {
        name: module
        for name, module in modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def load(
    engine: "DeepSpeedEngine",
    folder: Path,
    tag: str | None,
    optimizer: bool,
    scheduler: bool,
    module_only: bool,
) -> tuple[str, dict[str, Any]] | tuple[None, None]:
    native = engine._native
    with fail_together(native.world, "load_checkpoint: finding it"):
        path = _find(folder, tag)
        found = None if path is None else _C.Checkpoint(os.fsencode(path))
        if found and found.has_pickle:
            raise _C.Error(
                f"{path} is from an earlier release, which pickled sparse and complex tensors; load it and "
                "save it again with the C++ program that wrote it"
            )
    if len(set(native.world.gather_text("found" if found else "", "load_checkpoint: the outcome"))) > 1:
        raise _C.Error(f"only some ranks see a checkpoint in {folder}; all ranks must share the folder")
    if not found:
        if native.world.rank == 0:
            logger.warning("warning: there is no checkpoint in %s, so nothing was loaded", folder)
        return None, None

    native.discard_gradients()
    with_optimizer = optimizer and engine.optimizer is not None
    text, tensors = native.load(
        found.folder, module_only, with_optimizer, _identify_frozen(engine) if found.has_base else ""
    )
    if text.startswith(HEADER.encode()):
        state = _state_codec.decode(text[len(HEADER) :].decode(), tensors)
    else:
        client_state = {key: value for key, value in (("text", text), ("tensors", tensors)) if value}
        groups = [{"lr": rate} for rate in found.learning_rates] if engine.lr_scheduler is None else []
        state = {"client_state": client_state, "param_groups": groups, "scheduler": None, "extra_state": {}}
    for name, module in _with_extra_state(engine.module).items():
        if name in state["extra_state"]:
            module.set_extra_state(state["extra_state"][name])
    if not module_only:
        _restore_schedule(engine, state, with_optimizer, scheduler)
    return os.fsdecode(found.folder), state["client_state"]


def _find(folder: Path, tag: str | None) -> Path | None:
    """Returns None only if there is plainly nothing to resume from."""
    latest = folder / "latest"
    if tag is None and latest.is_file():
        tag = latest.read_text(encoding="utf-8-sig", errors="surrogateescape").strip()
    path = folder if tag is None else folder / tag
    if any(path.glob("*model_states.pt")):
        raise _C.Error(
            f"{path} is a checkpoint of DeepSpeed's; convert it with `deepshard import {path} OUTPUT`, and "
            "load OUTPUT"
        )
    if tag is not None or _C.has_checkpoint(os.fsencode(path)):
        return path
    if tags := sorted(entry.name for entry in folder.glob("*") if _C.has_checkpoint(os.fsencode(entry))):
        raise _C.Error(f"{folder} has no file named latest; pass one of its tags, such as {tags[-1]}")
    return None


def _restore_schedule(
    engine: "DeepSpeedEngine", state: dict[str, Any], optimizer: bool, schedule: bool
) -> None:
    scheduler, groups, saved = engine.lr_scheduler, engine._optimizer.groups, state["param_groups"]
    name, scheduler_state = state["scheduler"] or (None, {})
    is_same_scheduler = scheduler is not None and name == type(scheduler).__name__
    defaults = itertools.chain(engine._config_hyperparameters, itertools.repeat({}))
    # DeepSpeed saves no empty group.
    kept = [pair for pair in zip(groups, defaults) if pair[0]["params"] or len(saved) == len(groups)]
    if optimizer and saved and len(saved) != len(kept):
        raise _C.Error(
            f"the checkpoint's optimizer has {len(saved)} parameter groups, but this one has {len(groups)}; "
            "build it as it was, or pass load_optimizer_states=False"
        )
    # A scheduler computes the next learning rate from the present one, so that belongs to its state.
    if scheduler is None:
        restores_lr = schedule and optimizer
    else:
        restores_lr = schedule and is_same_scheduler and not isinstance(scheduler, ConfigScheduler)
    for (group, default), values in zip(kept, saved if len(saved) == len(kept) else []):
        for key, value in (default | values).items():
            is_of_schedule = key == "lr" or key.endswith(("_lr", "_momentum"))
            if (restores_lr and is_of_schedule) or (optimizer and not is_of_schedule):
                group[key] = value

    if isinstance(scheduler, ConfigScheduler):
        scheduler.load_state_dict(scheduler_state if is_same_scheduler else {"start": 0})
        if not schedule:
            scheduler.restart()
    elif schedule and is_same_scheduler:
        scheduler.load_state_dict(scheduler_state)
    elif schedule and scheduler is not None:
        # The checkpoint has only its count of steps, as one from C++ does.
        for _ in range(engine._native.counters.applied - getattr(scheduler, "last_epoch", 0)):
            scheduler.step()


def _identify_frozen(engine: "DeepSpeedEngine") -> str:
    """Returns a digest of a sample of the frozen parameters. It is the same in fp32 and in bf16."""
    digest = hashlib.sha256()
    divided = _experts.groups_of_divided(engine.module)
    for param in engine._never_trained:
        if not param.requires_grad and param.layout == torch.strided and param.is_floating_point():
            with GatheredParameters(param):
                group = divided.get(id(param))
                whole = param.detach() if group is None else _C.gather(param.detach(), group, 0)
                sample = whole.flatten()[:: whole.numel() // _SAMPLED_PER_PARAMETER | 1]
                digest.update(str(sample.bfloat16().tolist()).encode())
    digests = dict.fromkeys(
        engine._native.world.gather_text(digest.hexdigest()[:16], "the frozen parameters")
    )
    return "frozen parameters " + " ".join(digests)


def consolidated_state_dict(engine: "DeepSpeedEngine", without_frozen: bool) -> dict[str, Any] | None:
    """Collective. Gathers one parameter at a time, and returns the state on the CPU of rank 0."""
    keeps = engine.data_group.rank == engine.sequence_group.rank == 0
    divided = _experts.groups_of_divided(engine.module)
    state = engine.module.state_dict(keep_vars=True)
    copies: dict[int, Tensor | None] = {}
    for name, value in list(state.items()):
        if isinstance(value, nn.Parameter) and without_frozen and not value.requires_grad:
            del state[name]
        elif isinstance(value, Tensor):
            if id(value) not in copies:
                with GatheredParameters(value):
                    group = divided.get(id(value))
                    whole = value.detach() if group is None else _C.gather(value.detach(), group, 0)
                    copies[id(value)] = whole.to("cpu", copy=True) if keeps else None
            state[name] = copies[id(value)]
    return state if keeps else None


def save_state_dict(engine: "DeepSpeedEngine", file: Path, state: dict[str, Any] | None) -> None:
    with fail_together(engine._native.world, "save_16bit_model"):
        if engine.global_rank != 0 or state is None:
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".safetensors":
            from safetensors.torch import save

            untied = {
                name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()
            }
            _replace(file, lambda opened: opened.write(save(untied, {"format": "pt"})))
        else:
            _replace(file, lambda opened: torch.save(state, opened))


def _replace(file: Path, write: Any) -> None:
    """A crash leaves either the old file or the new one."""
    partial = file.with_name(file.name + ".partial")
    with partial.open("wb") as opened:
        write(opened)
        opened.flush()
        os.fsync(opened.fileno())
    partial.replace(file)
