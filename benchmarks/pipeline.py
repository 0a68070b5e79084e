"""Measure a GPT on two pipeline stages of one thread each, by schedule, mode and micro-batch count.

With `--race`, compare it instead with two independent runs side by side, which are its lower bound, and with
torch.distributed.pipelining.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from contestants import PEER_ENVIRONMENT, TORCHRUN
from measure import HERE, Result, execute, race, take_turns, train

LAYERS, WIDTH, HEADS, SEQUENCE, MICRO_BATCH = 8, 384, 6, 256, 2
MODEL = {"model_type": "gpt2", "n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "n_positions": SEQUENCE}
MODEL |= {"vocab_size": 256, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0, "tie_word_embeddings": False}


def run(model: str, steps: int, count: int, stages: int, **pipeline: str) -> Result:
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": count,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "pipeline": {"stages": stages},
        "deepshard": {"pipeline": pipeline},
    }
    return train(config, [f"--model={model}"], stages, steps)


def side_by_side(one: Callable[[], Result]) -> Result:
    """The time in which two runs together get through one batch."""
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: one(), range(2)))
    return Result(1 / sum(1 / r.step_seconds for r in both), sum(r.peak_mib for r in both))


def run_peer(steps: int, count: int, schedule: str) -> Result:
    sizes = [LAYERS, WIDTH, HEADS, SEQUENCE, MICRO_BATCH, count, steps]
    command = [*TORCHRUN, str(HERE / "peers/peer_pipeline.py"), schedule, *map(str, sizes)]
    job = execute(command, PEER_ENVIRONMENT)
    report = next(line for line in job.output.splitlines() if line.startswith('{"step_s"'))
    return Result(json.loads(report)["step_s"], job.peak_mib)


def tabulate(ours: Callable[..., Result], counts: list[int], rounds: int) -> None:
    modes = ["never", "except_last", "always"]
    rows = [(schedule, count) for schedule in ("1f1b", "gpipe") for count in counts]
    contestants = {
        f"{schedule} {count} {mode}": partial(ours, count, 2, schedule=schedule, checkpoint=mode)
        for schedule, count in rows
        for mode in modes
    }
    results = take_turns(contestants, rounds)
    print(f"| Schedule | Micro-batches | {' | '.join(modes)} |\n|---|---|---|---|---|")
    for schedule, count in rows:
        cells = []
        for mode in modes:
            own = results[f"{schedule} {count} {mode}"]
            rate = count * MICRO_BATCH * SEQUENCE / median(r.step_seconds for r in own)
            cells.append(f"{rate:.0f} tokens/s, {median(r.peak_mib for r in own):.0f} MiB")
        print(f"| {schedule} | {count} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench pipeline", description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--steps", type=int, choices=range(1, 1000), default=3, metavar="N")
    parser.add_argument("--micro-batches", type=int, choices=range(2, 257), nargs="+", metavar="N")
    parser.add_argument("--race", action="store_true", help="with the last of --micro-batches")
    parser.set_defaults(micro_batches=[4, 16])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(MODEL))
        ours = partial(run, model, options.steps)
        if not options.race:
            return tabulate(ours, options.micro_batches, options.rounds)
        count = options.micro_batches[-1]
        contestants = {
            "deepshard, 1F1B": partial(ours, count, 2),
            "Two independent runs": partial(side_by_side, partial(ours, count, 1)),
            "torch.distributed.pipelining, 1F1B": partial(run_peer, options.steps, count, "1f1b"),
            "torch.distributed.pipelining, GPipe": partial(run_peer, options.steps, count, "gpipe"),
        }
        race("Engine", contestants, options.rounds)


if __name__ == "__main__":
    main()
