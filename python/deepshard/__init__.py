"""Distributed training for PyTorch, with DeepSpeed's interface: `import deepshard as deepspeed`."""

from . import _torch_version  # noqa: F401  (it must run before the extension is loaded)

# isort: split
from . import (  # noqa: F401
    _api_names,
    accelerator,
    checkpoint,
    checkpointing,
    comm,
    ops,
    parallel,
    pipe,
    runtime,
    utils,
    zero,
)
from ._C import Error
from ._C import version as __version__
from ._initialize import add_config_arguments, initialize
from ._unsupported import refuse_other_names
from .accelerator import get_accelerator
from .comm import init_distributed
from .pipe import PipelineEngine, PipelineModule
from .runtime.engine import DeepSpeedEngine

__all__ = [
    "DeepSpeedEngine",
    "Error",
    "PipelineEngine",
    "PipelineModule",
    "__version__",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "ops",
    "parallel",
    "pipe",
    "runtime",
    "utils",
    "zero",
]
__getattr__ = refuse_other_names(__name__)
