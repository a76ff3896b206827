"""Whatever a file holds, it loads and runs or gets a message that names it. Every damage here is seeded."""

import json
import os
import random
import shutil
import struct
from pathlib import Path

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions
from chatui.engines.loader import load
from chatui.engines.models.architecture import read_architecture
from chatui.engines.models.decoder import record_shapes
from support.families import CASES, case_config, save_case
from support.gguf_files import Types, convert_case, write_gguf
from support.tiny_models import write_json

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
SAMPLES = Path(__file__).parents[1] / "quantizing" / "version_1"
SIZES = [0, 1, 2, 3, 31, 32, 64, 4096, 2**20, 2**31 - 1, 2**32 - 1]
ODD_VALUES = [
    *SIZES,
    -1,
    2**64,
    0.5,
    1e-20,
    1e30,
    float("nan"),
    True,
    False,
    "",
    "7",
    None,
    [],
    [1],
    [[1]],
    {},
    {"a": 1},
]
OPTIONS = LoadOptions(device="cpu", threads=1, context=64, engine="native")

# Damaged weights are infinite, and numpy says so.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def survives(path):
    try:
        with load(str(path), OPTIONS) as model:
            model.engine.feed([0], "last")
    except ChatuiError as error:
        assert str(path) in str(error) or "cannot run" in str(error)
        assert len(str(error)) < 2000
        return False
    return True


def damaged_bytes(data, header_bytes, draw):
    at = draw.randrange(header_bytes)
    patch = draw.choice([draw.randbytes(1), struct.pack("<I", draw.choice(SIZES)), struct.pack("<Q", 2**63 - 1)])
    return draw.choice(
        [data[:at], data[: draw.randrange(len(data))], *[data[:at] + patch + data[at + len(patch) :]] * 6]
    )


def damaged_json(value, draw):
    """One value, at any depth, is replaced or removed."""
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy = value.copy()
    if isinstance(value[key], dict | list) and value[key] and draw.random() < 0.8:
        copy[key] = damaged_json(value[key], draw)
    elif draw.random() < 0.15:
        del copy[key]
    else:
        copy[key] = draw.choice(ODD_VALUES)
    return copy


def test_gguf_headers(tmp_path):
    _, keys, tensors = convert_case(tmp_path, "llama3")
    data, draw, outcomes = (
        write_gguf(tmp_path / "m.gguf", keys, tensors, Types.Q4_0).read_bytes(),
        random.Random(0),
        set(),
    )
    header_bytes = data.rindex(b"output.weight") + 40
    for number in range(3 * ROUNDS):
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged_bytes(data, header_bytes, draw))
        outcomes.add(survives(path))
        path.unlink()
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "case", ["gemma4", "gemma4-experts", "qwen3_5", "lfm2", "phi3-longrope", "ministral3", "olmo3"]
)
def test_gguf_keys_and_shapes(case, tmp_path):
    _, keys, tensors = convert_case(tmp_path, case)
    draw, outcomes = random.Random(0), set()
    writable = [*SIZES, 0.5, -1.0, 1e30, float("nan"), True, "", "7", None, [1], [0.5] * 4, [3, 0, 1, 2], ["a"] * 4]
    for number in range(ROUNDS // 3):
        own_keys, own_tensors = dict(keys), dict(tensors)
        if draw.random() < 0.7:
            own_keys[draw.choice(list(keys)[1:])] = draw.choice(writable)
        else:
            name = draw.choice(list(tensors))
            own_tensors[name] = draw.choice(
                [tensors[name].T, tensors[name].ravel(), tensors[name][:1], tensors[name][None]]
            )
        outcomes.add(survives(path := write_gguf(tmp_path / f"{number}.gguf", own_keys, own_tensors, Types.Q8_0)))
        path.unlink()
    assert outcomes == {True, False}


@pytest.mark.parametrize("source", ["int4", "lut2", "bitnet", "qwen3_moe"])
def test_folders(source, tmp_path):
    folder, draw, outcomes = tmp_path / "model", random.Random(0), set()
    if source in CASES:
        save_case(folder, source)
    else:
        shutil.copytree(SAMPLES / source, folder)
    if source == "bitnet":
        settings = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
        settings |= {"modules_to_not_convert": ["lm_head"], "use_rms_norm": False, "rms_norm_eps": 1e-6}
        write_json(
            folder / "config.json", json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
        )
    files = {
        path: path.read_bytes() for path in sorted(folder.iterdir()) if path.name.endswith(("config.json", "tensors"))
    }
    for _ in range(ROUNDS):
        path = draw.choice([path for path in files if path.name != "generation_config.json"])
        data = files[path]
        header_bytes = 8 + int.from_bytes(data[:8], "little")
        if path.suffix == ".json":
            write_json(path, damaged_json(json.loads(data), draw))
        elif draw.random() < 0.3:
            path.write_bytes(damaged_bytes(data, header_bytes, draw))
        else:
            header = json.dumps(damaged_json(json.loads(data[8:header_bytes]), draw)).encode()
            path.write_bytes(len(header).to_bytes(8, "little") + header + data[header_bytes:])
        outcomes.add(survives(folder))
        path.write_bytes(data)
    assert outcomes == {True, False}


@pytest.mark.parametrize("case", CASES)
def test_configs(case, tmp_path):
    config, draw, refusals = json.loads(case_config(case).to_json_string()), random.Random(0), 0
    for _ in range(ROUNDS):
        try:
            record_shapes(read_architecture(damaged_json(config, draw), tmp_path))
        except ChatuiError:
            refusals += 1
    assert 0 < refusals < ROUNDS


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "is a web page"),
        (b"\x7fELF\x02\x01\x01\0", "does not start as a GGUF file does"),
        (struct.pack("<4sIQQ", b"GGUF", 1, 0, 0), "version 2 or 3"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 2**60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 2**60), "impossible size near byte 32"),
        (struct.pack("<4sIQQQsIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 8, 2**40), "impossible value"),
        (struct.pack("<4sIQQQsIQIQ", b"GGUF", 3, 1, 0, 1, b"t", 1, 2**50, 0, 0), "cut short: t ends at byte"),
        (struct.pack("<4sIQQQsIQIQ", b"GGUF", 3, 1, 0, 1, b"t", 1, 32, 36, 0), "GGUF type 36"),
    ],
)
def test_the_message_names_the_file_and_the_fault(data, fault, tmp_path, without_llama_cpp):
    (path := tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(ChatuiError, match=rf"m\.gguf\b.*{fault}"):
        load(str(path))
