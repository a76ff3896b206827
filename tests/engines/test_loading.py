import json

import pytest

from chatui.engines import ChatuiError, LoadOptions, Sampling, load
from chatui.engines.core.errors import Cancelled
from chatui.engines.core.progress import Monitor, Notice, Progress
from support.scripted import chat, generate
from support.tiny_models import save_tiny_model, write_json

ENGINES = ["native", "transformers"]


@pytest.fixture
def folder(tmp_path):
    save_tiny_model(tmp_path / "tiny")
    return tmp_path / "tiny"


def change_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def test_a_llama_runs_on_the_native_engine(folder):
    with load(str(folder)) as model:
        assert (model.info.engine, model.name) == ("native", str(folder.resolve()))
    with pytest.raises(ChatuiError, match="closed"):
        generate(model)


def test_another_model_runs_on_transformers_and_the_user_is_told_why(tmp_path):
    save_tiny_model(tmp_path, "gpt_neox")
    events = []
    with load(str(tmp_path), monitor=Monitor(events.append)) as model:
        assert model.info.engine == "transformers"
        assert "gpt_neox" in model.engine_reason
        assert any(isinstance(event, Notice) and model.engine_reason in event.text for event in events)
    with pytest.raises(ChatuiError, match=r"gpt_neox.*--engine transformers"):
        load(str(tmp_path), LoadOptions(engine="native"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data)), lambda _: b""])
def test_a_damaged_file_is_named(folder, engine, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ChatuiError, match=name):
        load(str(folder), LoadOptions(engine=engine))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("change", [{"num_hidden_layers": 3}, {"intermediate_size": 64}])
def test_weights_that_do_not_match_the_config_are_refused(folder, engine, change):
    change_config(folder, **change)
    with pytest.raises(ChatuiError, match=r"layers\.\d"):
        load(str(folder), LoadOptions(engine=engine))


def test_a_models_own_code_does_not_run_unasked(folder):
    change_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    (folder / "custom.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(ChatuiError, match="--trust-remote-code"):
        load(str(folder))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_load_stops_between_weights(folder, engine):
    monitor = Monitor(lambda event: isinstance(event, Progress) and event.total and monitor.cancel())
    with pytest.raises(Cancelled):
        load(str(folder), LoadOptions(engine=engine), monitor)


@pytest.mark.parametrize("engine", ENGINES)
def test_nothing_that_was_removed_from_a_chat_has_any_effect(folder, engine):
    def next_token(model, messages):
        events = generate(model, messages, Sampling(temperature=0, max_tokens=4), top_logprobs=5, ignore_eos=True)
        return dict(next(event.top_logprobs for event in events if hasattr(event, "top_logprobs")))

    options = LoadOptions(engine=engine, quant="none", bf16=False, threads=1)
    with load(str(folder), options) as warm:
        for messages in (
            chat("My code word is plum", "Noted", "Nice day", "Yes", "The word?"),
            chat("My code word is pear", "Noted", "Nice day", "Yes", "The word?"),
            chat("My code word is pear", "Noted", "The word?"),
            chat("The word?"),
            chat("The word?", system="Be brief"),
        ):
            with load(str(folder), options) as cold:
                assert next_token(warm, messages) == pytest.approx(next_token(cold, messages), abs=1e-4)
