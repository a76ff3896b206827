"""Small stand-ins for real models: random transformers models, and a tokenizer in SentencePiece's style."""

import json

import tokenizers
from tokenizers import decoders, models, normalizers, processors

from support.scripted import END, VOCAB_SIZE, byte_backend

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "eos_token_id": END,
}


def save_tiny_model(folder, model_type="llama", **changes):
    """Write a random model with a byte tokenizer into `folder`, and return its module."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | changes)).eval()
    module.save_pretrained(folder)
    byte_backend().save(str(folder / "tokenizer.json"))
    return module


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def sentencepiece_backend():
    """Marks spaces at the start of tokens, falls back to bytes and adds a start token, as Llama 2's does."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    merges = []
    for piece in ("<s>", "<|im_start|>", "<|im_end|>", "▁", *"abdeglnru"):
        vocabulary[piece] = len(vocabulary)
    for word in ("▁red", "▁green", "▁blue", "▁▁"):
        for length in range(2, len(word) + 1):
            merges.append((word[: length - 1], word[length - 1]))
            vocabulary[word[:length]] = len(vocabulary)
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 256)])
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    return backend
