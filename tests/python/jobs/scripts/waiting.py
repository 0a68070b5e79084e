"""Rank 0 waits in a step for rank 1, which never comes. The argument says what rank 1 does instead."""

import os
import signal
import sys
import threading
import time

import torch

import deepshard

what, transport = sys.argv[1:]
config = {
    "train_batch_size": 2,
    "optimizer": {"type": "SGD"},
    "zero_optimization": {"stage": 2, "overlap_comm": True},
    "deepshard": {"transport": transport, "timeout_seconds": 100},
}
engine, *_ = deepshard.initialize(model=torch.nn.Linear(3, 3), config=config)
if engine.global_rank == 1:
    if what == "raises":
        raise ValueError("a fault in the script")
    if what == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    torch.distributed.barrier()
    sys.exit()


def press_ctrl_c():
    """This thread runs only if the wait has released the GIL."""
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGINT)


if what == "idles":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
try:
    engine.backward(engine(torch.ones(3)).sum())
except KeyboardInterrupt:
    print("interrupted in backward")
    torch.distributed.barrier()
