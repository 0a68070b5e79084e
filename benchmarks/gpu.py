"""Time a decoder of Qwen2.5-0.5B's shape in bf16 on one GPU, beside eager and compiled PyTorch.

Run it with a Python that has PyTorch, and with `deepshard` on PATH.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median

from measure import HERE, Result, execute, take_turns

WARMUP_STEPS = 8
# Dense bf16 TFLOP/s, by a part of the GPU's name. The first that matches counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int

    def flops_per_token(self, sequence: int) -> float:
        """Counts six FLOPs for each matmul weight, plus attention without the saving from causal masking."""
        block = self.width * (2 * self.width + 2 * self.width * self.kv_heads // self.heads + 3 * self.inner)
        weights = self.layers * block + self.vocabulary * self.width
        return 6 * weights + 12 * self.layers * self.width * sequence

    def as_config(self, positions: int) -> dict[str, object]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": positions,
            "tie_word_embeddings": True,
        }


SHAPES = {"qwen2.5-0.5b": Shape(24, 896, 4864, 14, 2, 151936), "nano": Shape(2, 128, 352, 4, 2, 320)}


def run_deepshard(shape: Shape, options: argparse.Namespace) -> Result:
    config = {
        "train_micro_batch_size_per_gpu": options.batch,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "bf16": {"enabled": True},
    }
    with tempfile.TemporaryDirectory() as folder:
        config_file, data, metrics = (Path(folder, name) for name in ("ds_config.json", "data", "metrics"))
        Path(folder, "config.json").write_text(json.dumps(shape.as_config(options.seq_len)))
        config_file.write_text(json.dumps(config))
        length = 8 * options.batch * options.seq_len
        data.write_bytes(bytes(random.Random(0).choices(range(32, 127), k=length)))
        command = ["deepshard", "train", f"--config={config_file}", f"--data={data}", f"--metrics={metrics}"]
        command += [f"--model={folder}", "--byte-tokens", f"--seq-len={options.seq_len}"]
        command += [f"--device={options.device}", "--no-save"]
        # The last step's time is short, as no further step is queued during it.
        execute([*command, f"--steps={WARMUP_STEPS + options.steps + 1}"], dict(os.environ))
        rows = [json.loads(line) for line in metrics.read_text().splitlines()][WARMUP_STEPS:-1]
    return Result(fmean(row["seconds"] for row in rows), rows[-1].get("gpu_peak_bytes", 0) / 2**20)


def run_pytorch(shape: Shape, options: argparse.Namespace, *flags: str) -> Result:
    numbers = asdict(shape) | {"seq-len": options.seq_len, "batch": options.batch, "steps": options.steps}
    command = [sys.executable, str(HERE / "peers/peer_gpu.py"), f"--device={options.device}", *flags]
    command += [f"--warmup={WARMUP_STEPS}", *(f"--{name}={value}" for name, value in numbers.items())]
    output = execute(command, dict(os.environ)).output
    report = json.loads(next(line for line in output.splitlines() if line.startswith('{"seconds"')))
    return Result(report["seconds"], report["peak_bytes"] / 2**20)


def print_table(results: dict[str, list[Result]], options: argparse.Namespace) -> None:
    devices = execute(["deepshard", "devices"], dict(os.environ)).output.splitlines()
    gpu = next(line for line in devices if line.startswith(options.device))
    peak = options.peak_tflops or next((tflops for name, tflops in PEAKS.items() if name in gpu), None)
    print(f"{options.model} in bf16, {options.batch} x {options.seq_len} tokens a step, on {gpu}\n")
    print("| | Tokens/s | MFU | Peak GPU MiB | deepshard's lead (lowest to highest) |\n|---|---|---|---|---|")
    for name, own in results.items():
        speed = options.batch * options.seq_len / median(r.step_seconds for r in own)
        flops = speed * SHAPES[options.model].flops_per_token(options.seq_len)
        use = f"{flops / peak / 1e12:.1%}" if peak else "unknown"
        leads = [a.step_seconds / b.step_seconds for a, b in zip(own, results["deepshard"])]
        print(
            f"| {name} | {speed:,.0f} | {use} | {median(r.peak_mib for r in own):.0f} "
            f"| {median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f}) |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--model", choices=SHAPES, default="qwen2.5-0.5b")
    for name, default in {"seq-len": 1024, "batch": 16, "rounds": 3, "steps": 40}.items():
        parser.add_argument(f"--{name}", type=int, choices=range(1, 10_000), default=default, metavar="N")
    parser.add_argument("--peak-tflops", type=float, help="the GPU's dense bf16 peak, if it is not known")
    options = parser.parse_args()

    shape = SHAPES[options.model]
    contestants: dict[str, Callable[[], Result]] = {
        "deepshard": partial(run_deepshard, shape, options),
        "eager PyTorch": partial(run_pytorch, shape, options),
        "compiled PyTorch": partial(run_pytorch, shape, options, "--compile"),
    }
    print_table(take_turns(contestants, options.rounds), options)


if __name__ == "__main__":
    main()
