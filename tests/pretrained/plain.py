"""Fine-tuning with Transformers alone, as `deepshard train --no-shuffle` should repeat it."""

import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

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
    """Trains on a stream of tokens."""
    samples = torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)[: STEPS * BATCH].tolist()
    return fine_tune_on(model, [(sample, sample) for sample in samples], CONFIG)


def summed_loss(model, ids, labels):
    # In fp32, the softmax's sum over a large vocabulary loses the unlikely tokens.
    logits = model(torch.tensor([ids[:-1]])).logits[0].double()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")


def balancing_loss(model, examples):
    """Transformers' own loss, over all the examples' tokens at once."""
    passes = [model(torch.tensor([ids[:-1]]), output_router_logits=True).router_logits for ids, _ in examples]
    by_layer = tuple(torch.cat(logits) for logits in zip(*passes))
    return load_balancing_loss_func(by_layer, by_layer[0].size(1), model.config.num_experts_per_tok)


def fine_tune_on(model, examples, config, aux_loss_coef=0):
    """Trains on pairs of ids and labels, one at a time. Returns each step's loss and gradient norm."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, **config["optimizer"]["params"])
    rows = []
    for first in range(0, len(examples), config["train_batch_size"]):
        batch = examples[first : first + config["train_batch_size"]]
        count = sum(label != -100 for _, labels in batch for label in labels[1:])
        loss = sum(summed_loss(model, *example) for example in batch) / count
        if aux_loss_coef:
            loss = loss + aux_loss_coef * balancing_loss(model, batch)
        loss.backward()
        # In fp32, the norm of a large embedding's gradient is off by more than the tests allow.
        norm = torch.stack([weight.grad.double().norm() for weight in weights]).norm()
        torch.nn.utils.clip_grads_with_norm_(weights, config["gradient_clipping"], norm.float())
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"loss": loss.item(), "grad_norm": norm.item()})
    return rows


def chat_example(tokenizer, messages):
    """Labels a conversation in ChatML from its ids alone, which is not how deepshard does it."""
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    labels = [-100] * len(ids)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(
                messages[:turn], add_generation_prompt=True, return_dict=False
            )
            assert ids[: len(prompt)] == prompt
            end = ids.index(tokenizer.eos_token_id, len(prompt)) + 1
            labels[len(prompt) : end] = ids[len(prompt) : end]
    return ids, labels
