"""Time a Llama under PyTorch on one device: bf16 autocast, clipping and fused AdamW.

The loop never waits for the device. Prints one line of JSON.
"""

import argparse
import json
import time

import torch

from models import Llama


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ("layers", "width", "inner", "heads", "kv_heads", "vocabulary")
    for name in (*sizes, "seq-len", "batch", "warmup", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"

    model = Llama(*(getattr(options, name) for name in sizes))
    model.to(options.device)
    if options.compile:
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    tokens = torch.randint(256, (2, options.batch, options.seq_len), pin_memory=on_gpu)

    def train(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            inputs, targets = tokens.to(options.device, non_blocking=True)
            with torch.autocast(options.device, torch.bfloat16):
                loss = model(inputs, targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if not loss.isfinite().item():
            raise SystemExit("the loss is not finite")
        return (time.perf_counter() - start) / steps

    train(options.warmup)
    seconds = train(options.steps)
    print(json.dumps({"seconds": seconds, "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0}))


if __name__ == "__main__":
    main()
