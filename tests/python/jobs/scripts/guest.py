"""Prints what importing deepshard has changed in PyTorch."""

import os
import signal
import sys
import threading

import torch
import torch.utils.checkpoint


def snapshot():
    owners = [
        torch,
        torch.Tensor,
        torch.autograd,
        torch.nn.Module,
        torch.nn.functional,
        torch.optim.Optimizer,
    ]
    owners += [torch.distributed, torch.utils.checkpoint]
    state = {f"{owner.__name__}.{name}": id(value) for owner in owners for name, value in vars(owner).items()}
    return state | {
        "threads": (torch.get_num_threads(), threading.active_count()),
        "generator": torch.get_rng_state().tolist(),
        "modes": (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            str(torch._C._dispatch_tls_local_include_set()),
        ),
        "kernels": [
            torch._C._dispatch_dump(f"aten::{name}")
            for name in ("mm", "addmm", "linear", "native_layer_norm")
        ],
        "distributed": torch.distributed.is_initialized(),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "deepspeed": "deepspeed" in sys.modules,
    }


before = snapshot()
__import__("deepshard")
after = snapshot()
print([name for name in before if before[name] != after[name]])
