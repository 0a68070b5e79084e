"""ZeRO stage 3's two context managers."""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from . import _C, _config, _experts, _sharding, _world
from ._sharding import ZeroParamStatus
from ._unsupported import refuse, refuse_other_names

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]


class _ContextManager:
    """Runs `_scope` around a `with` block. Unlike a generator's context manager, it can be entered again."""

    def _scope(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def __enter__(self) -> None:
        self._open = self._scope()
        self._open.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._open.__exit__(kind, error, traceback)


class Init(_ContextManager):
    """Shards the large tensors of a model while it is being built, so that no rank needs memory for all of
    it.

    All ranks must run the same code inside it. The parameters keep their dtype until `initialize`.
    """

    depth = 0

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: _config.ConfigLike | None = None,
        config: _config.ConfigLike | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
    ) -> None:
        if mpu is not None:
            refuse("zero.Init(mpu=...)")
        if data_parallel_group not in (None, torch.distributed.group.WORLD):
            refuse("zero.Init(data_parallel_group=...)", "leave it out to shard over all ranks")
        given = config_dict_or_path if config_dict_or_path is not None else config
        self._config = {} if given is None else _config.preview(_config.source_of(given))
        self._enabled = enabled

    def _holder(self) -> _C.ShardedInit | None:
        limit = _config.lookup(
            self._config,
            "zero_optimization.stage3_max_live_parameters",
            _sharding.DEFAULT_MAX_LIVE_PARAMETERS,
        )
        offload = _config.lookup(self._config, "zero_optimization.offload_param", {})
        nvme_path = str(offload.get("nvme_path") or "") if offload.get("device") == "nvme" else ""
        if _world.world().size == 1 and not nvme_path:
            return None
        return _sharding.sharded_init(limit, nvme_path)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        if not self._enabled or Init.depth > 0:
            yield
            return
        holder = self._holder()
        earlier = {id(param): weakref.ref(param) for param in _all_parameters()}
        buffers: list[weakref.ref[Tensor]] = []
        hook = nn.modules.module.register_module_buffer_registration_hook(
            lambda _module, _name, buffer: buffers.append(weakref.ref(buffer)) if buffer is not None else None
        )
        Init.depth += 1
        try:
            with _sharding.sharding_new_tensors(holder):
                yield
        finally:
            Init.depth -= 1
            hook.remove()
        params = _all_parameters()
        _sharding.mark_as_zero_params(p for p in params if id(p) not in earlier or earlier[id(p)]() is not p)
        if holder is not None:
            for buffer in buffers:
                if (tensor := buffer()) is not None:
                    holder.restore(tensor)
            holder.finish(_world.world(), list(params))


def _all_parameters() -> list[nn.Parameter]:
    """A hook would miss the parameters of `copy.deepcopy`.

    The collection makes all ranks agree on what is alive.
    """
    gc.collect()
    return [item for item in gc.get_objects() if type(item) is nn.Parameter]


class GatheredParameters(_ContextManager):
    """Collective. Makes parameters whole on all ranks, to be read or edited.

    With `modifier_rank`, all ranks get that rank's values at the end. Without it, all must make the same
    edits.
    """

    depth = 0

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed = [] if params is None or not enabled else [params] if isinstance(params, Tensor) else params
        self._params = list({id(param): param for param in listed if param is not None}.values())
        self._modifier_rank = modifier_rank

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        by_owner: dict[_sharding.Owner | None, list[Tensor]] = {}
        for param in self._params:
            owner = _sharding.owner_of(param)
            if owner is not None or Init.depth > 0 or hasattr(param, "ds_id"):
                by_owner.setdefault(owner, []).append(param)
        if (
            by_owner
            and self._modifier_rank is not None
            and not 0 <= self._modifier_rank < _world.world().size
        ):
            raise ValueError(
                f"modifier_rank is {self._modifier_rank}, but there are {_world.world().size} ranks"
            )
        with contextlib.ExitStack() as stack:
            for owner, params in by_owner.items():
                stack.enter_context(
                    self._outside_engines(params) if owner is None else self._in(owner, params)
                )
                stack.enter_context(_marked_as_available(params))
                stack.enter_context(_keeping_numpy_arrays_valid(params))
            yield

    @contextlib.contextmanager
    def _in(self, engine: _sharding.Owner, params: list[Tensor]) -> Iterator[None]:
        if self._modifier_rank is not None and _experts.groups_of_divided(engine.module).keys() & map(
            id, params
        ):
            refuse(
                "modifier_rank for experts that the ranks have divided",
                "leave it out and edit each rank's own experts, or edit them before initialize",
            )
        with contextlib.closing(engine._native.gather(params)) as gathered:
            yield
            self._broadcast(params, engine._native.stage_group)
            gathered.write_back()

    @contextlib.contextmanager
    def _outside_engines(self, params: list[Tensor]) -> Iterator[None]:
        holder = _sharding.current_sharded_init()
        # The ranks may run different code here, so zero.Init must not shard what that creates.
        with contextlib.closing(_C.no_dispatch()) if Init.depth > 0 else contextlib.nullcontext():
            if holder is not None:
                holder.gather(params)
            GatheredParameters.depth += 1
            try:
                yield
            finally:
                GatheredParameters.depth -= 1
            self._broadcast(params, _world.world())
            if holder is not None and GatheredParameters.depth == 0:
                holder.shard()

    def _broadcast(self, params: list[Tensor], group: _C.Group) -> None:
        if self._modifier_rank is None or group.size == 1:
            return
        for param in params:
            values = param.data.contiguous()
            group.broadcast(values, self._modifier_rank % group.size, "the end of GatheredParameters")
            if not param.is_contiguous():
                param.data.copy_(values)


@contextlib.contextmanager
def _marked_as_available(params: list[Any]) -> Iterator[None]:
    before = [(param, param.ds_status) for param in params if hasattr(param, "ds_status")]
    for param, _ in before:
        param.ds_status = ZeroParamStatus.AVAILABLE
    try:
        yield
    finally:
        for param, status in before:
            param.ds_status = status


@contextlib.contextmanager
def _keeping_numpy_arrays_valid(params: list[Tensor]) -> Iterator[None]:
    """An array from `Tensor.numpy` points at the gathered memory, which the end of the block would free.

    That call marks the storage as not resizable, and the array holds a tensor, which can hold the memory.
    """
    storages = [
        (param, param.untyped_storage())
        for param in params
        if param.is_cpu and hasattr(param, "ds_id") and param.layout == torch.strided
    ]
    users_before = [torch._C._storage_Use_Count(storage._cdata) for _, storage in storages]
    try:
        yield
    finally:
        memory = {
            storage._cdata: _C.share_memory_of(param)
            for (param, storage), users in zip(storages, users_before)
            if not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > users
        }
        for item in gc.get_objects() if memory else ():
            if (
                type(item) is Tensor
                and torch._C._has_storage(item)
                and item.untyped_storage()._cdata in memory
            ):
                vars(item).setdefault("_gathered_memory", memory[item.untyped_storage()._cdata])


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Does nothing, because the engine gathers a parameter for whichever operator reads it."""


__getattr__ = refuse_other_names(__name__)
