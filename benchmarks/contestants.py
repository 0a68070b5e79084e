"""Runs a workload of peers/models.py under deepshard or a peer, on 2 ranks of one thread."""

import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from measure import ENVIRONMENT, HERE, Result, execute, mpirun, train, train_command

# Huge pages spare the peers most of their page faults.
PEER_ENVIRONMENT = ENVIRONMENT | {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
PEERS = {"deepspeed": "DeepSpeed", "ddp": "DDP", "compiled": "Compiled DDP", "fsdp2": "FSDP2"}
MICRO_BATCHES = {"smollm2": 1, "gpt2-long": 1, "gpt2": 1, "gpt-mini": 4, "seq2seq": 8, "unet": 3, "resnet": 8}
ADAMW_BYTES = 28  # per parameter: AdamW reads the gradient, and reads and writes the value and two moments


def multiplies_bf16() -> bool:
    """Whether the processor has instructions for bf16. Without them, PyTorch is far faster in fp32."""
    return any(flag in Path("/proc/cpuinfo").read_text() for flag in ("avx512_bf16", "amx_bf16"))


def plugin_arguments(workload: str) -> list[str]:
    plugin = Path(shutil.which("deepshard") or "").parent / "../lib/libbench_workloads.so"
    return [f"--model={plugin}", f"--model-option=workload={workload}"]


@dataclass(frozen=True)
class Case:
    workload: str
    stage: int = 2
    dtype: str = "fp32"
    recompute: bool = False

    def __str__(self) -> str:
        suffix = ", checkpointing" if self.recompute else ""
        return f"{self.workload}, {self.dtype}, stage {self.stage}{suffix}"

    def config(self) -> dict[str, object]:
        config: dict[str, object] = {
            "train_micro_batch_size_per_gpu": MICRO_BATCHES[self.workload],
            "gradient_clipping": 1.0,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
            "bf16": {"enabled": self.dtype == "bf16"},
            "zero_optimization": {"stage": self.stage},
        }
        return config | ({"activation_checkpointing": {}} if self.recompute else {})

    def arguments(self) -> list[str]:
        if self.workload == "smollm2":
            return [f"--model={HERE / 'smollm2'}", "--seq-len=1024"]
        if self.workload in ("gpt2", "gpt2-long"):
            return ["--model=gpt2", f"--seq-len={128 if self.workload == 'gpt2' else 1024}"]
        if self.workload == "gpt-mini":
            return ["--model=gpt2-mini", "--seq-len=256"]
        return plugin_arguments(self.workload)


def run_deepshard(case: Case, settings: list[str], steps: int, weigh: bool) -> Result:
    return train(case.config(), case.arguments() + [f"--set={text}" for text in settings], 2, steps, weigh)


def run_on_threads(case: Case, settings: list[str], steps: int, weigh: bool) -> Result:
    """One rank with 2 threads takes both ranks' samples."""
    config = case.config() | {"train_micro_batch_size_per_gpu": 2 * MICRO_BATCHES[case.workload]}
    return train(
        config, case.arguments() + [f"--set={text}" for text in settings], 1, steps, weigh, threads=2
    )


def run_peer(case: Case, peer: str, dtype: str, steps: int) -> Result:
    """A peer measures its own memory, which does not slow it."""
    engine = ["--peer=ddp", "--compile"] if peer == "compiled" else [f"--peer={peer}"]
    command = [*TORCHRUN, str(HERE / "peers/peer_bench.py"), *engine, f"--steps={steps}"]
    command += [f"--workload={case.workload}", f"--stage={case.stage}", f"--dtype={dtype}"]
    job = execute(command + ["--checkpointing"] * case.recompute, PEER_ENVIRONMENT, weigh=False)
    report = json.loads(next(line for line in job.output.splitlines() if line.startswith('{"peer"')))
    peak = max(report["setup_peak_pss_mib"], report["peak_pss_mib"])
    return Result(report["step_s"], peak, report["start_to_first_step_s"])


def count_work(case: Case) -> tuple[float, float]:
    """Returns one rank's matmul FLOPs in a step, and the bytes that its optimizer reads and writes."""
    with tempfile.TemporaryDirectory() as folder:
        config = case.config() | {"flops_profiler": {"enabled": True, "profile_step": 1}}
        command = mpirun(2) + train_command(folder, config, case.arguments(), 2)
        output = execute(command, ENVIRONMENT, False).output
    (flops,) = re.findall(r"with the [a-z ]+: (\d+) FLOPs", output)
    (parameters,) = re.findall(r"whose model has (\d+)", output)
    return float(flops), float(parameters) * ADAMW_BYTES / (2 if case.stage > 0 else 1)


def best_rates() -> dict[str, float]:
    """Returns a rank's best FLOPs per second in each dtype, and bytes per second, while both ranks work."""
    output = execute([*mpirun(2), "deepshard_bench_kernels", "--rates"], ENVIRONMENT, False).output
    return dict(json.loads(next(line for line in output.splitlines() if line.startswith('{"fp32_flops"'))))


def run_lower_bound(dtype: str, flops: float, moved_bytes: float) -> Result:
    """Returns the time for that work, at the best throughput and bandwidth that both ranks reach now."""
    rates = best_rates()
    return Result(flops / rates[f"{dtype}_flops"] + moved_bytes / rates["bytes"], 0)
