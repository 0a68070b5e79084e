"""Fine-tuning with Transformers alone, as `deepshard train --no-shuffle` should repeat it."""

import torch

BATCH, LENGTH, STEPS = 4, 32, 10
CONFIG = {
    "train_batch_size": BATCH,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 100},
}


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def fine_tune(model, ids):
    """Returns each step's loss and gradient norm."""
    optimizer = torch.optim.AdamW(model.parameters(), **CONFIG["optimizer"]["params"])
    samples = torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)
    rows = []
    for batch in samples[: STEPS * BATCH].split(BATCH):
        # In fp32, the softmax's sum over a large vocabulary loses the unlikely tokens.
        logits = model(batch[:, :-1]).logits.double()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        # In fp32, the norm of a large embedding's gradient is off by more than the tests allow.
        norm = torch.stack([p.grad.double().norm() for p in model.parameters()]).norm()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), CONFIG["gradient_clipping"], norm.float())
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"loss": loss.item(), "grad_norm": norm.item()})
    return rows
