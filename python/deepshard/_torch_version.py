"""Refuses a PyTorch other than the one that the extension was compiled against."""

import torch

from deepshard_cli.torch_version import describe_mismatch

if mismatch := describe_mismatch(str(torch.__version__)):
    raise ImportError(mismatch)
