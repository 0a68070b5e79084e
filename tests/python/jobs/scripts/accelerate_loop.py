"""A loop on accelerate, with a model that zero.Init shards. It compares itself with plain training."""

import sys

import accelerate
import peft
import torch
import transformers as hf
from transformers.integrations import HfDeepSpeedConfig

folder = sys.argv[1]
state = accelerate.PartialState(cpu=True)
sizes = {"hidden_size": 128, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2}
torch.manual_seed(0)
original = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=300, **sizes))
original.save_pretrained(folder)
state.wait_for_everyone()


def adapt(model):
    model.resize_token_embeddings(290)
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))


plain = adapt(original)
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0,
    "zero_optimization": {
        "stage": 3,
        "stage3_max_live_parameters": 1,
        "stage3_param_persistence_threshold": 0,
    },
}
enables_zero_init = HfDeepSpeedConfig(config)
accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
model = adapt(hf.AutoModelForCausalLM.from_pretrained(folder))
data = torch.randint(290, (12, 8), generator=torch.Generator().manual_seed(2))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), lr=0.5), torch.utils.data.DataLoader(data, batch_size=1)
)
for tokens in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()

plain_optimizer = torch.optim.SGD(plain.parameters(), lr=0.5)
for tokens in data.split(4):
    plain(input_ids=tokens, labels=tokens).loss.backward()
    plain_optimizer.step()
    plain_optimizer.zero_grad()
weights = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    torch.testing.assert_close(dict(weights), dict(plain.state_dict()))
    print("equal after", model.global_steps, "steps")
