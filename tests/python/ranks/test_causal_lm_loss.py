import copy

import pytest
import torch
import transformers as hf
from twins import Twins, config_for, start

WORDS = 8200  # enough for the head's backward to leave out the ignored tokens


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, attention_dropout=0.2, **sizes)
    )


def batch():
    tokens = torch.randint(WORDS, (2, 40))
    mask = torch.arange(40) < torch.tensor([[40], [27]])
    labels = tokens.masked_fill(~mask | (torch.rand(2, 40) < 0.4), -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def reading_the_logits(model):
    outputs = model(**batch())
    outputs.logits.register_hook(lambda gradient: gradient * 2)
    return outputs.loss + outputs.logits[0, 3].square().mean()


def editing_the_logits(model):
    outputs = model(**batch())
    outputs.logits.div_(3)
    return outputs.loss


def with_shifted_labels(model):
    inputs = batch()
    return model(**inputs, shift_labels=inputs["labels"].flip(1), num_items_in_batch=torch.tensor(90)).loss


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "loss_of",
    [lambda model: model(**batch()).loss, reading_the_logits, editing_the_logits, with_shifted_labels],
)
def test_a_causal_language_model_trains_as_with_its_own_loss(loss_of, stage):
    Twins(small_llama(), config_for(stage), loss_of).train(2)


def largest_saved(model):
    """Returns the bytes of the largest tensor that a forward pass saves."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
        model(**batch())
    return max(sizes)


def test_it_saves_no_fp32_logits_and_leaves_the_model_unchanged():
    model = small_llama()
    plain = copy.deepcopy(model).bfloat16()
    engine = start(model, config_for(bf16={"enabled": True}))
    assert largest_saved(engine) * 2 == largest_saved(plain)
    assert model.loss_function is plain.loss_function


def test_a_scripted_module_is_left_alone():
    torch.manual_seed(0)
    layer = torch.nn.Linear(6, 3)
    plain = torch.nn.Sequential(copy.deepcopy(layer))
    Twins(torch.nn.Sequential(torch.jit.script(layer)), config_for(), plain=plain).train(1)


def test_a_loss_of_the_scripts_own_stays_and_so_do_errors():
    model = small_llama()
    engine = start(model, config_for())
    model.loss_function = lambda **_: torch.tensor(7.0)
    assert engine(**batch()).loss == 7
    engine.destroy()
    engine = start(small_llama(), config_for())
    inputs = batch()
    assert engine(**inputs | {"labels": torch.full((2, 40), -100)}).loss.isnan()
    with pytest.raises(IndexError, match="out of bounds"):
        engine(**inputs | {"labels": torch.full((2, 40), WORDS)})
