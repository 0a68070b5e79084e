"""Under `deepshard run`, this makes `deepspeed` and its modules other names for deepshard's."""

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

import deepshard


class _AliasImporter:
    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("deepspeed."):
            return None
        own_name = name.replace("deepspeed", "deepshard", 1)
        if own_name not in sys.modules:  # deepshard imports all its modules at once
            raise ModuleNotFoundError(
                f"deepshard does not have {name}; docs/reference/python-api.md lists what it has", name=name
            )
        return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = sys.modules[module.__name__.replace("deepspeed", "deepshard", 1)]


def __getattr__(name: str) -> Any:
    return getattr(deepshard, name)


# The version of DeepSpeed whose interface deepshard follows. Libraries compare it with their minimum.
__version__ = "0.19.6"
sys.meta_path.insert(0, _AliasImporter())
