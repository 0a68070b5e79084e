"""Time a GPT's training step on two stages of torch.distributed.pipelining, for ../pipeline.py."""

import json
import sys
import time
from statistics import median

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from models import GptBlock, token_loss, tokens
from peer_bench import ADAMW, MAX_GRAD_NORM, WARMUP_STEPS

VOCABULARY = 256


class Embeddings(nn.Module):
    def __init__(self, positions: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(positions, width)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.tokens(inputs) + self.positions.weight


def clip_across_stages(weights: list[Tensor]) -> None:
    squares = nn.utils.get_total_norm([weight.grad for weight in weights], foreach=True).square()
    dist.all_reduce(squares)
    nn.utils.clip_grads_with_norm_(weights, MAX_GRAD_NORM, squares.sqrt(), foreach=True)


def main() -> None:
    layers, width, heads, sequence, micro_batch, count, steps = map(int, sys.argv[2:])
    dist.init_process_group("gloo")
    first = dist.get_rank() == 0
    blocks = [GptBlock(width, heads) for _ in range(layers // 2)]
    head = [nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)]
    model = nn.Sequential(Embeddings(sequence, width), *blocks) if first else nn.Sequential(*blocks, *head)
    stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    schedule = (Schedule1F1B if sys.argv[1] == "1f1b" else ScheduleGPipe)(stage, count, loss_fn=token_loss)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, fused=True, **ADAMW)

    seconds = []
    for _ in range(WARMUP_STEPS + steps):
        inputs, targets = tokens(VOCABULARY, count * micro_batch, sequence)
        start = time.perf_counter()
        if first:
            schedule.step(inputs, return_outputs=False)
        else:
            schedule.step(target=targets, return_outputs=False)
        clip_across_stages(weights)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    if first:
        print(json.dumps({"step_s": median(seconds[WARMUP_STEPS:])}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
