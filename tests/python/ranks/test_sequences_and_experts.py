import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM
from twins import STAGES, config_for, sgd, start, whole_state

import deepshard
from deepshard import parallel
from deepshard._sequence_parallel import _attend_causally
from deepshard.checkpoint.utils import clone_tensors_for_torch_save

FAMILIES = Path(__file__).parents[2] / "pretrained/families"
several_ranks = pytest.mark.skipif("dist.get_world_size() == 1")


def load(family):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(FAMILIES / family, **options).train()


def splitting(sequences=False, experts=False, **own):
    ranks = dist.get_world_size()
    return {
        "sequence_parallel_size": ranks if sequences else 1,
        "expert_parallel": {"enabled": experts, "autoep_size": ranks},
        "deepshard": own,
    }


def batch_of(kind, seed):
    """Rows of 13 tokens, which no number of ranks divides."""
    ids = torch.randint(4, 51, (2, 13), generator=torch.Generator().manual_seed(seed))
    if kind == "packed":
        positions = torch.tensor([[*range(4), *range(9)], [*range(10), *range(3)]])
        labels = ids.masked_fill(positions == 0, -100)
        return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}
    mask = torch.ones_like(ids)
    if kind == "padded":
        mask[0, 5:] = mask[1, 11:] = 0
    if kind == "padded on the left":
        mask[0, :5] = mask[1, :2] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def assert_same_weights(engine, plain):
    engine.destroy()
    torch.testing.assert_close(whole_state(engine.module), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "stage", "kind", "recomputes"),
    [
        ("llama", 0, "full", False),
        ("mistral", 1, "padded", True),
        ("qwen3", 2, "packed", False),
        ("gemma3_text", 3, "packed", True),
        ("olmo2", 3, "padded on the left", False),
        ("qwen2", 1, "packed", False),
        ("smollm3", 2, "full", True),
    ],
)
def test_split_sequences_train_as_transformers_does(family, stage, kind, recomputes):
    model, plain = load(family), load(family)
    if recomputes:
        model.gradient_checkpointing_enable()
    engine, optimizer = start(model, config_for(stage, **splitting(sequences=True))), sgd(plain.parameters())
    for step in range(3):
        batch = batch_of(kind, step)
        expected = plain(**batch).loss
        expected.backward()
        if step == 0:
            loss = engine.verify(lambda batch=batch: engine(**batch).loss)
        else:
            engine.backward(loss := engine(**batch).loss)
        engine.step()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        norm = nn.utils.clip_grad_norm_(plain.parameters(), torch.inf)
        assert engine.get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(engine, plain)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("sequences", [False, True])
def test_divided_experts_train_as_transformers_does_on_the_whole_batch(stage, sequences, shared_folder):
    family = ["mixtral", "qwen3_moe"][stage % 2]
    plain = load(family)
    plain.router_aux_loss_coef = 0.5
    optimizer = sgd(plain.parameters())
    for step in range(2):
        # The second step resumes with the experts undivided.
        config = config_for(stage, 2, **splitting(sequences, experts=step == 0, router_aux_loss_coef=0.5))
        engine = start(load(family), config)
        if stage >= 2:
            engine.module.gradient_checkpointing_enable()
        if step > 0:
            engine.load_checkpoint(shared_folder)
        replicas = engine.data_group
        batches = [batch_of("padded", 10 * step + part) for part in range(2 * replicas.size)]
        whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
        expected = plain(**whole, output_router_logits=True)
        expected.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        own = batches[replicas.rank :: replicas.size]
        for batch in own:
            engine.measure_expert_load(engine, **batch)
        for batch in own:
            engine.backward(engine(**batch).loss)
            engine.step()
        assert engine.get_aux_loss() == pytest.approx(0.5 * expected.aux_loss.item(), rel=1e-5)
        assert [sum(load) for load in engine.get_expert_load().values()] == [
            plain.config.num_experts_per_tok * whole["attention_mask"].sum()
        ] * len(expected.router_logits)
        engine.save_checkpoint(shared_folder)
        assert_same_weights(engine, plain)


class Block(nn.Module):
    """A model of one's own, which splits its tokens if it is given a group."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv = nn.Linear(6, 36)
        self.mixture = parallel.MixtureOfExperts(12, 5, experts=6, aux_loss_coef=0)

    def forward(self, x, group=None):
        def attend(*qkv):
            return F.scaled_dot_product_attention(
                *(t.transpose(1, 2) for t in qkv), is_causal=True
            ).transpose(1, 2)

        own = x if group is None else parallel.scatter(x, group, 1)
        qkv = self.qkv(own).unflatten(2, (3, 4, 3)).unbind(2)
        attended = attend(*qkv) if group is None else parallel.ulysses_attention(*qkv, group, attend)
        total = self.mixture(attended.flatten(2)).sub(1).square().sum()
        return (total if group is None else parallel.sum(total, group)) / x.size(1)


@pytest.mark.parametrize("stage", STAGES)
def test_a_model_of_ones_own_uses_both(stage):
    plain = Block()
    engine = start(copy.deepcopy(plain), config_for(stage, **splitting(sequences=True, experts=True)))
    optimizer = sgd(plain.parameters())
    for step in range(3):
        x = torch.randn(2, 12, 6, generator=torch.Generator().manual_seed(step))
        plain(x).backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.verify(engine, x, engine.sequence_group)
        engine.step()
    assert_same_weights(engine, plain)


@several_ranks
def test_a_model_whose_tokens_cannot_be_split_is_refused():
    with pytest.raises(NotImplementedError, match="gemma2"):
        start(load("gemma2"), config_for(**splitting(sequences=True)))


@several_ranks
def test_a_loss_that_would_be_replaced_is_refused():
    engine, batch = start(load("llama"), config_for(**splitting(sequences=True))), batch_of("padded", 0)
    with pytest.raises(NotImplementedError, match="labels on padding"):
        engine(**batch | {"labels": batch["input_ids"]})
    with pytest.raises(NotImplementedError, match="use_cache=False"):
        engine(**batch_of("packed", 0) | {"use_cache": True})
    engine.module.loss_function = lambda logits, **_: logits.sum()
    with pytest.raises(NotImplementedError, match="a loss of its own"):
        engine(**batch)


@pytest.mark.parametrize(("length", "window"), [(20, 6), (600, 7), (601, 300), (256, 255)])
def test_a_window_is_computed_in_blocks(length, window):
    q, k, v = (torch.randn(1, heads, length, 4) for heads in (2, 1, 1))
    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    expected = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    torch.testing.assert_close(_attend_causally(q, k, v, window), expected)


@several_ranks
@pytest.mark.parametrize("stage", [1, 3])
def test_no_call_loses_or_mixes_up_divided_experts(stage, shared_folder):
    plain = load("mixtral")
    model = (
        load("mixtral") if dist.get_rank() == 0 else AutoModelForCausalLM.from_config(plain.config).float()
    )
    engine = start(model, config_for(stage, **splitting(sequences=True, experts=True)))
    with pytest.raises(NotImplementedError, match="modifier_rank"):
        deepshard.zero.GatheredParameters(model.parameters(), modifier_rank=0).__enter__()
    with deepshard.zero.GatheredParameters(model.model.norm.weight, modifier_rank=0):
        model.model.norm.weight.data.fill_(2 + dist.get_rank())
    plain.model.norm.weight.data.fill_(2)
    if stage < 3:
        torch.testing.assert_close(clone_tensors_for_torch_save(model.state_dict()), plain.state_dict())
        with pytest.raises(NotImplementedError, match="save_16bit_model"):
            torch.save(model.state_dict(), shared_folder / str(dist.get_rank()))
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError):
                model.save_pretrained(shared_folder / "half")
    engine.save_16bit_model(shared_folder)
    torch.testing.assert_close(torch.load(shared_folder / "pytorch_model.bin"), plain.state_dict())
    assert_same_weights(engine, plain)


@several_ranks
def test_a_failed_initialize_leaves_all_experts():
    model = load("mixtral")
    model.model.norm.weight = nn.Parameter(model.lm_head.weight.data[0])
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(deepshard.Error):
        start(model, config_for(1, **splitting(experts=True)))
    torch.testing.assert_close(model.state_dict(), expected)


@pytest.mark.parametrize("hidden_by", ["freezing", "reentrant checkpoints"])
def test_a_layer_outside_the_graph_counts_towards_the_balancing_loss(hidden_by, shared_folder):
    def started(experts):
        model = load("mixtral")
        if hidden_by == "freezing":
            model.model.embed_tokens.requires_grad_(False)
            model.model.layers[0].requires_grad_(False)
        else:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        return start(model, config_for(1, **splitting(experts=experts, router_aux_loss_coef=0.5)))

    engine, batch = started(True), batch_of("full", 0)
    engine.measure_expert_load(engine, **batch)
    engine.backward(engine(**batch).loss)
    engine.step()
    expected = load("mixtral")(**batch, output_router_logits=True).aux_loss
    assert engine.get_aux_loss() == pytest.approx(0.5 * expected.item(), rel=1e-5)
    engine.save_checkpoint(shared_folder, exclude_frozen_parameters=True)
    engine = started(False)
    engine.load_checkpoint(shared_folder)
    with pytest.raises(deepshard.Error, match="model.layers.0.mlp, which is frozen"):
        engine.backward(engine(**batch).loss)
