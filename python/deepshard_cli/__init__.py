"""The `deepshard` command of the Python package. It is apart from `deepshard`, whose import loads PyTorch."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import NoReturn

from .import_checkpoint import import_checkpoint
from .run import run
from .torch_version import PACKAGE, describe_mismatch


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    elif sys.argv[1:2] == ["import"]:
        import_checkpoint(sys.argv[2:])
    else:
        _start_native_command(sys.argv[1:])


def _start_native_command(arguments: list[str]) -> NoReturn:
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit(
            "deepshard: error: this environment has no PyTorch; install the version that deepshard was "
            "built for"
        )
    folder = Path(torch.origin).parent
    if mismatch := describe_mismatch(runpy.run_path(str(folder / "version.py"))["__version__"]):
        sys.exit(f"deepshard: error: {mismatch}")
    environment = {"DEEPSHARD_PYTHON": sys.executable, **os.environ}
    libraries = [
        (folder / "lib" / "libtorch_cpu.so").resolve().parent,
        *sorted(folder.parent.glob("nvidia/*/lib")),
    ]
    paths = [*map(str, libraries), os.environ.get("LD_LIBRARY_PATH")]
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
    os.execve(PACKAGE / "bin" / "deepshard", ["deepshard", *arguments], environment)
