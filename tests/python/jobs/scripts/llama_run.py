"""`llama_run.py ENGINE [CONFIG FOLDER]...` trains a small Llama to step 10, on `deepspeed` or on `deepshard`.

DeepSpeed saves step 5 in FOLDER, and deepshard resumes from there. Both write the losses into that folder.
The checkpoints in ../saved_by_deepspeed were made this way, under `torchrun --nproc-per-node 2`.
"""

import importlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

MODEL = Path(__file__).parents[3] / "pretrained/families/llama"
LENGTH, STEPS = 16, 10


def tokens():
    return torch.arange(2000) ** 2 // 7 % 51


def train(name, config, folder):
    library = importlib.import_module(name)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    # Two groups make DeepSpeed keep two flat buffers.
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
    engine, *_ = library.initialize(
        model=model, model_parameters=groups, config=json.loads(config.read_text())
    )
    if name == "deepshard":
        assert engine.load_checkpoint(folder)[1]["epoch"] == 3
    shape = (STEPS, engine.gradient_accumulation_steps(), dist.get_world_size(), -1, LENGTH + 1)
    batches = tokens().unfold(0, LENGTH + 1, LENGTH)[: STEPS * engine.train_batch_size()].reshape(shape)
    losses = []
    for micro_batches in batches[engine.global_steps :, :, dist.get_rank()]:
        total = torch.zeros(())
        for batch in micro_batches:
            logits = engine(batch[:, :-1]).logits.float()
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            engine.backward(loss)
            engine.step()
            total += loss.item() / (shape[1] * shape[2])
        dist.all_reduce(total)
        losses.append(total.item())
        if name == "deepspeed" and engine.global_steps == 5:
            engine.save_checkpoint(folder, client_state={"epoch": 3})
    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps(losses[-5:]) + "\n")
        for script in folder.glob("zero_to_*.py"):
            script.unlink()


if __name__ == "__main__":
    for config, folder in zip(sys.argv[2::2], sys.argv[3::2]):
        train(sys.argv[1], Path(config), Path(folder))
