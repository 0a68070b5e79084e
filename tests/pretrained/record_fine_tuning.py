"""Make the small models in families/ and chat/, and record how Transformers and PEFT train them."""

import json
import random
import shutil
from pathlib import Path

import torch
from plain import CONFIG, chat_example, fine_tune_on, logits_of
from safetensors.torch import save_file
from small_models import FAMILIES, SIZES, load, random_examples, randomized, save_family, with_adapter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

HERE = Path(__file__).parent
FAST = CONFIG | {"optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "weight_decay": 0.01, "eps": 1e-6}}}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = (HERE.parent / "reference/text.txt").read_text().split()


def write_json(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def conversations(count, seed):
    draw = random.Random(seed)

    def said(role):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(1, 9)))}

    roles = [["user", "assistant"], ["system", "user", "assistant"], ["user", "assistant"] * 2]
    return [[said(role) for role in draw.choice(roles)] for _ in range(count)]


def record_families(root):
    examples = random_examples(20)
    probe = max(examples, key=lambda example: len(example[0]))[0]
    expected = {"config": FAST, "examples": examples, "probe": probe, "full": {}, "lora": {}, "balanced": {}}
    logits = {}
    for name in FAMILIES:
        save_family(name, root / name)
        logits[name] = logits_of(load(root / name), probe)
        expected["full"][name] = fine_tune_on(load(root / name), examples, FAST)
        if name in ("mixtral", "qwen3_moe"):
            expected["balanced"][name] = fine_tune_on(load(root / name), examples, FAST, aux_loss_coef=0.5)
        if name in ("gpt2", "phi3", "gemma2"):
            adapted = with_adapter(load(root / name), root / f"{name}-adapter")
            expected["lora"][name] = fine_tune_on(adapted, examples, FAST)
    save_file(logits, root / "logits.safetensors")
    write_json(root / "expected.json", expected)


def make_chat_tokenizer():
    """It adds a BOS token, as its template also does, and pads with the token that ends a turn."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<s>", "<|im_start|>", "<|im_end|>", "<|spare|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, special_tokens=specials)
    tokenizer.train_from_iterator([" ".join(WORDS)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    names = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **names)


def record_chat(root):
    tokenizer = make_chat_tokenizer()
    tokenizer.save_pretrained(root / "model")
    write_json(root / "model/tokenizer.json", json.loads((root / "model/tokenizer.json").read_text()))
    sizes = {"vocab_size": 320, "max_position_embeddings": 256, "bos_token_id": 0, "pad_token_id": 2}
    torch.manual_seed(0)
    model = randomized(
        AutoModelForCausalLM.from_config(LlamaConfig(**SIZES | sizes, tie_word_embeddings=True))
    )
    model.get_input_embeddings().weight.data[3] = 0  # reserved, and never trained
    model.bfloat16().save_pretrained(root / "model")
    data = {"train": conversations(18, 0), "test": conversations(5, 1)}
    for name, records in data.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps({"messages": m}) + "\n" for m in records))
    examples = [chat_example(tokenizer, messages) for messages in data["train"]]
    held_out = [chat_example(tokenizer, messages) for messages in data["test"]]
    adapted = with_adapter(load(root / "model"), root / "adapter")
    expected = {"config": FAST, "probe": examples[0][0], "labels": examples[0][1]}
    expected["baseline"] = fine_tune_on(load(root / "model"), held_out, FAST | {"train_batch_size": 5})[0][
        "loss"
    ]
    expected["full"] = fine_tune_on(load(root / "model"), examples, FAST)
    expected["lora"] = fine_tune_on(adapted, examples, FAST)
    expected["lora_logits"] = logits_of(adapted, examples[0][0])[-1].tolist()
    write_json(root / "expected.json", expected)


if __name__ == "__main__":
    for folder, record in (("families", record_families), ("chat", record_chat)):
        shutil.rmtree(HERE / folder, ignore_errors=True)
        (HERE / folder).mkdir()
        record(HERE / folder)
