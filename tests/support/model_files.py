"""The files of small models, made without torch, and laid out as other programs keep them."""

import hashlib
import json
import math
import struct

import numpy as np
import safetensors.numpy

from chatui.engines.models.architecture import read_architecture
from chatui.engines.models.decoder import record_shapes
from support.mock_hub import COMMIT
from support.scripted import byte_backend
from support.tiny_models import SIZES

TINY = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
LLAMA_8B = TINY | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def model_files(padding=0, **changes):
    """A random Llama in three shards that really loads. Each shard gets `padding` more bytes."""
    config = TINY | changes
    tensor_info, random = record_shapes(read_architecture(config, "config.json")), np.random.default_rng(0)
    shapes = {**tensor_info.matrices, **tensor_info.constants}
    places = {name: SHARDS[index % 3] for index, name in enumerate(shapes)}
    files = described(config) | {"model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}
    for shard in SHARDS:
        tensors = {name: random.normal(0, 0.2, shapes[name]).astype("f4") for name in shapes if places[name] == shard}
        files[shard] = safetensors.numpy.save(tensors, {"padding": " " * padding})
    return files


def described(config):
    """All of a model but its weights."""
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": byte_backend().to_str().encode(),
        "tokenizer_config.json": json.dumps({"chat_template": _TEMPLATE}).encode(),
    }


def gguf_start(architecture="llama", **own):
    """A GGUF file with the keys of Llama 3 8B, and no tensors."""
    sizes = {"block_count": 32, "context_length": 131072, "embedding_length": 4096, "feed_forward_length": 14336}
    sizes |= {"attention.head_count": 32, "attention.head_count_kv": 8, "vocab_size": 128256, **own}

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    keys = [text("general.architecture") + struct.pack("<I", 8) + text(architecture)]
    keys += [text(f"{architecture}.{key}") + struct.pack("<II", 4, value) for key, value in sizes.items()]
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + b"".join(keys)


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def put_in_hub_cache(cache, repo, files):
    folder = write_files(cache / f"models--{repo.replace('/', '--')}", {"refs/main": COMMIT.encode()})
    return write_files(folder / "snapshots" / COMMIT, files)


def put_in_ollama(root, place, weights, kind="model"):
    """`place` is such as "registry.ollama.ai/library/llama3/8b". Answers with the blob."""
    digest = hashlib.sha256(weights).hexdigest()
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}]
    write_files(
        root, {f"manifests/{place}": json.dumps({"layers": layers}).encode(), f"blobs/sha256-{digest}": weights}
    )
    return root / "blobs" / f"sha256-{digest}"


def write_sparse_safetensors(path, shapes):
    """Zeros in bfloat16, as a hole in the file: a large model's header without its disk space."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
