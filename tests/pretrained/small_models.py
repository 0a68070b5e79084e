"""A small random model of each family, with the settings that set the family apart switched on."""

import copy
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 51
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 8, "intermediate_size": 12, "num_hidden_layers": 2, "max_position_embeddings": 64,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5,
    "short_factor": [1.1, 1.5], "long_factor": [2.0, 5.0],
}  # fmt: skip
GEMMA = {"sliding_window": 5, "query_pre_attn_scalar": 3}
FAMILIES = {
    "gpt2": {
        "vocab_size": VOCABULARY, "n_embd": 16, "n_head": 4, "n_layer": 2, "n_inner": 12, "n_positions": 32,
        "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True,
        "bos_token_id": 1, "eos_token_id": 2,
    },
    "llama": SIZES | {"rope_parameters": YARN, "hidden_act": "gelu", "tie_word_embeddings": True},
    "mistral": SIZES | {"sliding_window": 6},
    "qwen2": SIZES | {
        "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1,
        "rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.3, "truncate": False, "mscale": 2.0,
                                   "mscale_all_dim": 0.5},
    },
    "qwen3": SIZES | {"attention_bias": True, "rope_parameters": YARN | {"attention_factor": 0.8}},
    "smollm3": SIZES | {
        "num_hidden_layers": 3, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 7,
    },
    "phi3": SIZES | {
        "hidden_size": 32, "sliding_window": 15, "original_max_position_embeddings": 16,
        "rope_parameters": LONGROPE,
    },
    "olmo2": SIZES,
    "mixtral": SIZES | {"sliding_window": 6, "num_local_experts": 12},
    "qwen3_moe": SIZES | {
        "num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 12, "num_experts_per_tok": 3,
        "moe_intermediate_size": 5, "use_sliding_window": True, "sliding_window": 7,
    },
    "gemma2": SIZES | GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": SIZES | GEMMA | {
        "num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
}  # fmt: skip


def save_family(name, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **copy.deepcopy(FAMILIES[name]))
    randomized(AutoModelForCausalLM.from_config(config)).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def randomized(model):
    with torch.no_grad():
        for weight in model.parameters():
            is_gain = weight.dim() == 1 and bool((weight == 1).all())
            weight.normal_(1 if is_gain else 0, 0.25)
    return model


def load(folder):
    # Only the eager attention applies Gemma 2's cap.
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def with_adapter(model, folder, rank=2):
    """Adds LoRA with a B that is not 0, and saves it."""
    torch.manual_seed(1)
    has_experts = hasattr(model.config, "num_experts_per_tok")
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if has_experts else "all-linear"
    config = LoraConfig(r=rank, lora_alpha=3 * rank, target_modules=targets, task_type="CAUSAL_LM")
    config.fan_in_fan_out = model.config.model_type == "gpt2"
    model = get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, 0, 0.02)
    model.peft_config["default"].base_model_name_or_path = ""
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    return model


def random_examples(count):
    """Each is its ids and its labels. Some are longer than the windows and than longrope's first range."""
    draw = random.Random(0)
    examples = []
    for _ in range(count):
        ids = draw.choices(range(VOCABULARY), k=draw.choice([3, 6, 9, 12, 21, 28]))
        prompt = draw.randrange(1, len(ids))
        examples.append((ids, [-100] * prompt + ids[prompt:]))
    return examples
