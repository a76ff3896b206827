"""Gives a small Qwen 3.5 model an MTP head, which transformers neither builds nor saves."""

import copy
import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from support.families import randomize, save_case


def mtp_modules(module):
    decoder, width = module.model, module.config.hidden_size
    layer = next(layer for layer in reversed(decoder.layers) if hasattr(layer, "self_attn"))
    norms = {name: copy.deepcopy(decoder.norm) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    parts = {"fc": torch.nn.Linear(2 * width, width, bias=False), "layers": torch.nn.ModuleList([copy.deepcopy(layer)])}
    return randomize(torch.nn.ModuleDict(parts | norms))


def save_with_mtp(folder, case, **changes):
    """The transformers module, and the head's parts."""
    module = save_case(folder, case, **changes)
    mtp, weights = mtp_modules(module), load_file(folder / "model.safetensors")
    weights |= {f"mtp.{name}": tensor.contiguous() for name, tensor in mtp.state_dict().items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return module, mtp


def as_extra_layer(module, mtp, config):
    """A module and a config for `gguf_conversion`, under the names that llama.cpp's converter gives the head."""
    layer = f"model.layers.{config['num_hidden_layers']}."
    names = {"layers.0.": "", "fc.": "eh_proj.", "norm.": "shared_head.norm."}
    names |= {"pre_fc_norm_embedding.": "enorm.", "pre_fc_norm_hidden.": "hnorm."}
    weights = dict(module.state_dict())
    for name, tensor in mtp.state_dict().items():
        old = next(filter(name.startswith, names))
        weights[layer + names[old] + name.removeprefix(old)] = tensor
    longer = config | {"num_hidden_layers": config["num_hidden_layers"] + 1}
    return SimpleNamespace(state_dict=lambda: weights, model=module.model), longer


@torch.no_grad()
def true_draft_logits(module, mtp, ids, drafts):
    """After the last of `ids` and after each of `drafts`, from transformers' own layer and norms."""
    decoder = module.model
    hidden = decoder(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
    previous, tokens, rows = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], dim=1), list(ids), []
    for following in [*drafts, 0]:
        embedded = mtp["pre_fc_norm_embedding"](decoder.embed_tokens(torch.tensor([tokens])))
        x = mtp["fc"](torch.cat([embedded, mtp["pre_fc_norm_hidden"](previous)], dim=-1))
        positions = torch.arange(len(tokens))[None]
        rope = decoder.rotary_emb(
            x, positions if module.config.model_type == "qwen3_next" else positions.expand(3, 1, -1)
        )
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        last = mtp["norm"](mtp["layers"][0](x, position_embeddings=rope, attention_mask=mask))[:, -1:]
        rows.append(module.lm_head(last)[0, 0])
        previous, tokens = torch.cat([previous, last], dim=1), [*tokens, following]
    return torch.stack(rows).numpy()
