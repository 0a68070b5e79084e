"""Print the seconds for which DeepSpeed's save_checkpoint stops GPT-2 124M, and those until it is on disk."""

import argparse
import os
import shutil
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from models import WORKLOADS
from peer_bench import make_deepspeed, train_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, required=True)
    parser.add_argument("--saves", type=int, required=True)
    parser.add_argument("--folder", required=True)
    parser.set_defaults(peer="deepspeed", bucket_mib=25, dtype="fp32", zero={}, micro_batch=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    workload = WORKLOADS["gpt2"]
    peer = make_deepspeed(workload.model(), args)
    engine: Any = peer.forward
    seconds, synced = [], []
    for number in range(args.saves):
        train_step(peer, workload.batch())
        dist.barrier()
        start = time.perf_counter()
        engine.save_checkpoint(args.folder, tag=str(number))
        seconds.append(time.perf_counter() - start)
        os.sync()
        synced.append(time.perf_counter() - start)
        if dist.get_rank() == 0:
            shutil.rmtree(Path(args.folder, str(number)))
    if dist.get_rank() == 0:
        print(f"save seconds {median(seconds)} {median(synced)}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
