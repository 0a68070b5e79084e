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
PEERS = {"deepspeed": "DeepSpeed", "ddp": "DDP", "fsdp2": "FSDP2"}
MICRO_BATCHES = {"gpt2": 1, "gpt-mini": 4, "seq2seq": 8, "unet": 3}
ADAMW_BYTES = 28  # per parameter: AdamW reads the gradient, and reads and writes the value and two moments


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
        if self.workload == "gpt2":
            return ["--model=gpt2", "--seq-len=128"]
        if self.workload == "gpt-mini":
            return ["--model=gpt2-mini", "--seq-len=256"]
        return plugin_arguments(self.workload)


def run_deepshard(case: Case, settings: list[str], steps: int, weigh: bool) -> Result:
    return train(case.config(), case.arguments() + [f"--set={text}" for text in settings], 2, steps, weigh)


def run_peer(case: Case, peer: str, steps: int, weigh: bool) -> Result:
    command = [*TORCHRUN, str(HERE / "peers/peer_bench.py"), f"--peer={peer}", f"--steps={steps}"]
    command += [f"--workload={case.workload}", f"--stage={case.stage}", f"--dtype={case.dtype}"]
    job = execute(command + ["--checkpointing"] * case.recompute, PEER_ENVIRONMENT, weigh)
    report = json.loads(next(line for line in job.output.splitlines() if line.startswith('{"peer"')))
    return Result(report["step_s"], job.peak_mib, report["start_to_first_step_s"])


def count_work(case: Case) -> tuple[float, float]:
    """Returns one rank's matmul FLOPs in a step, and the bytes that its optimizer reads and writes."""
    with tempfile.TemporaryDirectory() as folder:
        config = case.config() | {"flops_profiler": {"enabled": True, "profile_step": 1}}
        command = mpirun(2) + train_command(folder, config, case.arguments(), 2)
        output = execute(command, ENVIRONMENT, False).output
    (flops,) = re.findall(r"with the [a-z ]+: (\d+) FLOPs", output)
    (parameters,) = re.findall(r"whose model has (\d+)", output)
    return float(flops), float(parameters) * ADAMW_BYTES / (2 if case.stage > 0 else 1)


def run_lower_bound(flops: float, moved_bytes: float, _steps: int, _weigh: bool) -> Result:
    """Returns the time for that work, at the best throughput and bandwidth that both ranks reach now."""
    output = execute([*mpirun(2), "deepshard_bench_kernels", "--rates"], ENVIRONMENT, False).output
    rates = json.loads(next(line for line in output.splitlines() if line.startswith('{"flops"')))
    return Result(flops / rates["flops"] + moved_bytes / rates["bytes"], 0)
