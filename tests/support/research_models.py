"""Model code as a researcher would write it, saved beside the checkpoints that it makes."""

import importlib.util

import torch

# Byte-level and differential. Takes keywords, returns a tensor and has no cache.
DIFFERENTIAL = """
import math

import torch
from torch import nn
from torch.nn import functional


class ByteTokenizer:
    def __init__(self, special_tokens=3):
        self.im_end_id = 256 + special_tokens - 2

    def encode(self, data, add_special_tokens=True):
        return [256, *data, 257] if add_special_tokens else list(data)

    def decode(self, ids):
        return bytes(token for token in ids if token < 256)


class Block(nn.Module):
    def __init__(self, width, heads, hidden, depth):
        super().__init__()
        self.heads, self.start = heads, 0.8 - 0.6 * math.exp(-0.3 * depth)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.lambdas = nn.Parameter(0.1 * torch.randn(4, width // heads // 2))
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        first, second = (
            functional.scaled_dot_product_attention(queries, keys, v, is_causal=True)
            for queries, keys in zip(q.chunk(2, -1), k.chunk(2, -1))
        )
        q1, k1, q2, k2 = self.lambdas
        mixed = first - ((q1 @ k1).exp() - (q2 @ k2).exp() + self.start) * second
        mixed = functional.rms_norm(mixed, mixed.shape[-1:]) * (1 - self.start)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class DiffTransformerLLM(nn.Module):
    def __init__(self, vocab_size, embed_dim, num_layers, num_heads, ffn_hidden_dim, max_seq_len, dropout=0.0):
        super().__init__()
        self.token_embedding = nn.Embedding(vocab_size, embed_dim)
        positions = torch.arange(max_seq_len * embed_dim).view(max_seq_len, -1).pow(2).sin()
        self.register_buffer("positions", positions, persistent=False)
        self.blocks = nn.Sequential(*(Block(embed_dim, num_heads, ffn_hidden_dim, n) for n in range(num_layers)))
        self.dropout, self.norm = nn.Dropout(dropout), nn.LayerNorm(embed_dim)
        self.head = nn.Linear(embed_dim, vocab_size, bias=False)

    def forward(self, ids):
        x = self.dropout(self.token_embedding(ids) + self.positions[: ids.shape[1]])
        return self.head(self.norm(self.blocks(x)))
"""
SIZES = {
    "vocab_size": 259,
    "embed_dim": 64,
    "num_layers": 2,
    "num_heads": 2,
    "ffn_hidden_dim": 128,
    "max_seq_len": 128,
}

# Recurrent, with a tied head. Takes a dict, returns an object, keeps a cache and must be prepared.
RECURRENT = """
from types import SimpleNamespace

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config["vocab_size"], config["width"])
        self.mix = nn.Linear(config["width"], config["width"])
        self.head = nn.Linear(config["width"], config["vocab_size"], bias=False)
        self.head.weight = self.embed.weight
        self.lengths = []

    def prepare_for_inference(self):
        self.mix.weight.data = self.mix.weight.data.sign() * self.mix.weight.data.abs().mean()

    def forward(self, input_ids, use_cache=False, caches=None, logits_to_keep=0):
        self.lengths.append(input_ids.shape[1])
        state, states = 0 if caches is None else caches, []
        for x in self.embed(input_ids).unbind(1):
            state = torch.tanh(self.mix(x + state))
            states.append(state)
        logits = self.head(torch.stack(states, 1)[:, -logits_to_keep:])
        return SimpleNamespace(logits=logits, caches=state if use_cache else None)
"""


def write_code(path, source):
    """Saves the code and returns it as a module that chatui knows nothing of."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader("__main__", None))
    exec(source, vars(module))
    torch.manual_seed(0)
    return module


def logits_of(module, ids):
    with torch.no_grad():
        output = module.eval()(torch.tensor([ids]))
    return getattr(output, "logits", output)[0].numpy()
