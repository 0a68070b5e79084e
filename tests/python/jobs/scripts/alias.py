"""Prints what `deepspeed` is, here, in a worker and in another program."""

import importlib.metadata
import multiprocessing
import subprocess
import sys

import deepspeed
import deepspeed.ops.adam
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus


def names():
    return [
        deepspeed.initialize.__module__,
        deepspeed.ops.adam.FusedAdam.__module__,
        ZeroParamStatus.__module__,
    ]


if __name__ == "__main__":
    print(sys.argv[1:], importlib.metadata.version("deepspeed"), {name.split(".")[0] for name in names()})
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("worker", pool.apply(names) == names())
    print(
        "program", subprocess.run([sys.executable, "-c", "import deepspeed"], capture_output=True).returncode
    )
    import deepspeed.moe.layer
