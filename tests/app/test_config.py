import tomllib
from pathlib import Path

import pytest

from chatui.app.config import Config, layer, read_config
from chatui.app.tui.commands.table import COMMANDS
from chatui.app.tui.toolkit.keymap import Keymap
from chatui.engines.backends.remote.endpoints import Endpoint, read_endpoints
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import LoadOptions, Sampling
from chatui.engines.sources.catalogue.folders import added_folders

TEXT = 'version = 1\ntop_p = 0.9\nquant = "int8"\nsystem = "Sé bref"\nstop = ["END"]\n[keys]\nquit = "f10"\n'
EXPECTED = Config({"top_p": 0.9, "quant": "int8", "system": "Sé bref", "stop": ["END"]}, {"keys": {"quit": "f10"}})


def read(home, data):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_bytes(data)
    return read_config()


def test_no_file_is_an_empty_config():
    assert read_config() == Config()


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("top_p", "Top-P").replace('"int8"', '" INT8 "').replace("[keys]", "[Keys]").encode(),
        TEXT.replace('["END"]', '"END"').replace("version = 1\n", "").encode(),
    ],
)
def test_a_file_is_read_as_people_save_it(chatui_home, data):
    assert read(chatui_home, data) == EXPECTED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"temprature = 1", "Did you mean 'temperature'"),
        (b"temperature = nan", "from 0 to 5"),
        (b"[temperature]", "from 0 to 5"),
        (b"top_p = 1\nTOP_P = 0.5", "set twice"),
        (b"version = 2", "Upgrade"),
        (b"[key]\nquit = 'f10'", r"Did you mean \[keys\]"),
        (b"[sampling]\ntop_p = 0.5", "Settings go above all tables"),
        (b"models = 'a'", "must be a table"),
        pytest.param(b"#" * 3_000_000, "the limit is 2 MB", id="oversized"),
        (b"top_p = 0,9", "line 1"),
        (TEXT.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(chatui_home, data, cause):
    with pytest.raises(ChatuiError, match=f"config.toml.*{cause}"):
        read(chatui_home, data)


def test_a_flag_beats_the_panel_which_beats_the_file_which_beats_the_model():
    config = Config({"temperature": 0.2, "top_p": 0.2, "min_p": 0.2, "seed": 1, "quant": "none", "stop": ["x"]})
    settings = layer(config, {"temperature": 0.4}, {"temperature": 0.3, "top_p": 0.3, "seed": None})
    defaults = Sampling(temperature=0.1, top_p=0.1, min_p=0.1, top_k=1)
    assert settings.sampling(defaults) == Sampling(temperature=0.4, top_p=0.3, min_p=0.2, top_k=1)
    assert settings.load_options() == LoadOptions(quant="none")
    assert settings.request(()).stop == ("x",)


def test_a_version_1_file_keeps_its_meaning(chatui_home):
    data = (Path(__file__).parent / "samples" / "config-v1.toml").read_bytes()
    config, written = read(chatui_home, data), tomllib.loads(data.decode())
    settings = layer(config, {})
    understood = vars(settings.request(())) | vars(settings.load_options()) | vars(settings.sampling(Sampling()))
    understood |= {key: config.values[key] for key in ("model", "theme", "idle_minutes")} | {"system": settings.system}
    for key in written.keys() - {"version", "keys", "models", "endpoints"}:
        assert understood[key] == (tuple(written[key]) if key == "stop" else written[key]), key
    assert Keymap(COMMANDS, config.tables["keys"]).keys["new"] == ["ctrl+k", "f12"]
    assert added_folders() == [Path.home() / "models"]
    assert read_endpoints() == [Endpoint("https://lab.example/v1", "lab", "LAB_API_KEY", 60)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (".".join("a" * 20_000) + " = 1", "the key in line 2 has 20,000 dotted parts"),
        ("[" + " . ".join(['"a"'] * 20_000) + "]", "has 20,000 dotted parts"),
        ("seed = " + "9" * 5000, "the number in line 2 has thousands of digits"),
        ("version = 0x" + "f" * 5000, "the number in line 2 has thousands of digits"),
    ],
    ids=len,
)
def test_an_absurd_key_or_number_is_named(chatui_home, line, cause):
    with pytest.raises(ChatuiError, match=cause):
        read(chatui_home, f"top_k = 1\n{line}\n".encode())
