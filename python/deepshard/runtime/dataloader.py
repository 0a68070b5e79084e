"""The loader that `initialize` returns for `training_data`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from .._unsupported import refuse_other_names

__all__ = ["DeepSpeedDataLoader", "RepeatingLoader"]


class DeepSpeedDataLoader(DataLoader[Any]):
    """A DataLoader that moves its DistributedSampler on to a new order after each epoch."""

    def __iter__(self) -> Any:
        yield from super().__iter__()
        if isinstance(self.sampler, DistributedSampler):
            self.sampler.set_epoch(self.sampler.epoch + 1)

    @property
    def data_sampler(self) -> Any:
        return self.sampler


class RepeatingLoader:
    """An iterator that starts its loader again whenever that ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)


__getattr__ = refuse_other_names(__name__)
