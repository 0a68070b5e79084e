"""Make the small Llama and the tokenizers here, and record what Hugging Face's libraries do with them."""

import json
from pathlib import Path

import torch
from mixed_text import mixed_text
from plain import CONFIG, fine_tune, logits_of
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import pre_tokenizers as cuts
from transformers import AutoModelForCausalLM, LlamaConfig

HERE = Path(__file__).parent
WORDS = (
    r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def make_tokenizer(text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = cuts.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_end|>"]
    alphabet = cuts.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, special_tokens=specials)
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.add_tokens([AddedToken("<|end", normalized=True)])
    return tokenizer


def variants(base, text):
    """Each is a JSON merge patch of the tokenizer, with the ids that it then gives."""
    bare = cuts.ByteLevel(add_prefix_space=False, use_regex=False)
    start = processors.TemplateProcessing(single="<|im_end|> $A", special_tokens=[("<|im_end|>", 1)])
    for cut, after, whole in [
        (base.pre_tokenizer, None, False),
        (cuts.ByteLevel(add_prefix_space=True), None, False),
        (cuts.Sequence([cuts.Digits(individual_digits=True), base.pre_tokenizer]), None, False),
        (cuts.Sequence([cuts.Split(Regex(WORDS), "isolated"), bare]), start, True),
        (cuts.Sequence([cuts.Split(Regex(r"\p{L}+| "), "removed", invert=True), bare]), None, False),
    ]:
        patch = {"pre_tokenizer": json.loads(cut.__getstate__()), "model": {"ignore_merges": whole}}
        patch["post_processor"] = after and json.loads(after.__getstate__())
        described = json.loads(base.to_str())
        described |= patch | {"model": described["model"] | patch["model"]}
        yield {"patch": patch, "ids": Tokenizer.from_str(json.dumps(described)).encode(text).ids}


def make_model():
    rotary = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0}
    rotary |= {"high_freq_factor": 3.0, "original_max_position_embeddings": 40}
    config = LlamaConfig(
        vocab_size=423, hidden_size=24, num_attention_heads=4, num_key_value_heads=2, head_dim=8,
        intermediate_size=40, num_hidden_layers=2, max_position_embeddings=64, rope_parameters=rotary,
        attention_bias=True, mlp_bias=True, bos_token_id=1, eos_token_id=0, pad_token_id=222,
    )  # fmt: skip
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, 1 if "norm" in name else 0, 0.25)
    model.bfloat16().save_pretrained(HERE / "llama", max_shard_size="40KB")
    return AutoModelForCausalLM.from_pretrained(HERE / "llama", dtype=torch.float32)


def main():
    tokenizer = make_tokenizer(mixed_text(60_000, 1))
    model = make_model()
    tokenizer.save(str(HERE / "llama/tokenizer.json"), pretty=False)
    text = mixed_text(1500, 2)
    ids = tokenizer.encode((HERE.parent / "reference/text.txt").read_text()).ids
    prompt = tokenizer.encode("The").ids
    greedy = model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=12, suppress_tokens=[421, 422]
    )
    expected = {"text": text, "tokenizers": list(variants(tokenizer, text)), "ids": ids[:60]}
    expected |= {"last_logits": logits_of(model, ids[:60])[-1].tolist(), "greedy": greedy[0].tolist()}
    expected |= {"config": CONFIG, "steps": fine_tune(model, ids)}
    (HERE / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
