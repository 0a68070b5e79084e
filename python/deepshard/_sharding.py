"""Tracks who holds the shards of a parameter: an engine, or `zero.Init` until there is one."""

import contextlib
import enum
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from . import _C, _world

DEFAULT_MAX_LIVE_PARAMETERS = 10**9


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class Owner(Protocol):
    module: nn.Module
    _native: _C.Engine
    _param_ids: set[int]

    def _setting(self, dotted_key: str, default: Any = None) -> Any: ...
    def _close(self) -> None: ...
    def _follow_cleared_gradients(self) -> None: ...


# The engines, oldest first. All ranks create them in the same order.
engines: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()
_serials = itertools.count()
_sharded_init: _C.ShardedInit | None = None


def add_engine(engine: Owner) -> int:
    engines[key := next(_serials)] = engine
    return key


def owner_of(param: Tensor) -> Owner | None:
    return next((engine for engine in engines.values() if id(param) in engine._param_ids), None)


def current_sharded_init() -> _C.ShardedInit | None:
    return _sharded_init


def sharded_init(
    max_live_parameters: int = DEFAULT_MAX_LIVE_PARAMETERS, nvme_path: str = ""
) -> _C.ShardedInit:
    """Returns the one holder of all shards outside engines. The first call decides its settings."""
    global _sharded_init
    if _sharded_init is None:
        _sharded_init = _C.ShardedInit(_world.world(), max_live_parameters, nvme_path)
    return _sharded_init


@contextlib.contextmanager
def sharding_new_tensors(holder: _C.ShardedInit | None) -> Iterator[None]:
    with contextlib.closing(holder.enter()) if holder is not None else contextlib.nullcontext():
        yield


def mark_as_zero_params(params: Iterable[Any]) -> None:
    """Adds the attributes by which other libraries recognize stage 3. The shape itself never changes."""
    for param in params:
        param.ds_id = getattr(param, "ds_id", None) or next(_serials) + 1
        param.ds_shape, param.ds_numel = param.shape, param.numel()
        param.ds_status = ZeroParamStatus.NOT_AVAILABLE
