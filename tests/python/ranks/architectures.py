"""Small models of many kinds, each with a function that returns its loss on a random micro-batch."""

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokens(length=7):
    return torch.randint(4, 50, (2, length))


def padding_mask():
    return torch.arange(7) < torch.randint(3, 8, (2, 1))


def bert():
    model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=50, max_position_embeddings=16, **SMALL))
    return model, lambda net: net(input_ids=tokens(), attention_mask=padding_mask(), labels=tokens()).loss


def t5():
    config = hf.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    model = hf.T5ForConditionalGeneration(config)
    return model, lambda net: net(input_ids=tokens(), attention_mask=padding_mask(), labels=tokens(5)).loss


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **SMALL))
    return model, lambda net: net(pixel_values=torch.randn(2, 3, 8, 8), labels=torch.randint(3, (2,))).loss


def whisper():
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
    }
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = hf.WhisperConfig(
        vocab_size=50,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=6,
        max_target_positions=8,
        begin_suppress_tokens=None,
        **sizes,
        **ids,
    )
    model = hf.WhisperForConditionalGeneration(config)
    return (
        model,
        lambda net: net(input_features=torch.randn(2, 4, 12), labels=tokens(5)).loss,
    )


def llama():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_key_value_heads=1, **SMALL))
    return model, lambda net: net(input_ids=tokens(), attention_mask=padding_mask(), labels=tokens()).loss


def with_lora(model):
    """Without the usual zeros in lora_B, the first step has a gradient for every adapter."""
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False)
    )


def resnet():
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[8, 12], depths=[1, 2], layer_type="basic", num_labels=3
    )
    model = hf.ResNetForImageClassification(config)
    return model, lambda net: net(pixel_values=torch.randn(2, 3, 32, 32), labels=torch.randint(3, (2,))).loss


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 6)
        self.lstm = nn.LSTM(6, 5, num_layers=2, dropout=0.1, bidirectional=True, batch_first=True)
        self.head = nn.Linear(10, 50)

    def forward(self, words, lengths):
        packed = pack_padded_sequence(self.embedding(words), lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=7)[0])


def lstm():
    """The ranks' sequences have different lengths."""
    return Tagger(), lambda net: F.cross_entropy(net(tokens(), torch.randint(1, 8, (2,))).mT, tokens())


class UpBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.SiLU(), nn.Dropout(0.1)
        )

    def forward(self, maps):
        size = maps[-1].shape[-2:]
        return [self.body(torch.cat([F.interpolate(x, size) for x in maps], 1)), *maps[1:]]


class UNet(nn.Module):
    """`run(block, maps)` calls a block, which takes and returns a list of tensors."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        self.down = nn.ModuleList([UpBlock(2, 3), UpBlock(3, 4), UpBlock(4, 5)])
        self.up = nn.ModuleList([UpBlock(9, 4), UpBlock(7, 2)])

    def forward(self, x):
        skips = []
        for block in self.down:
            skips += self.run(block, [F.avg_pool2d(skips[-1], 2) if skips else x])
        x = skips.pop()
        for block in self.up:
            x, _ = self.run(block, [x, skips.pop()])
        return x


def unet_loss(net):
    return F.mse_loss(net(torch.randn(2, 2, 8, 8)), torch.randn(2, 2, 8, 8))
