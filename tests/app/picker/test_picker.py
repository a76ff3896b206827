import pytest

from chatui.engines.sources.catalogue import models_on_disk
from chatui.engines.sources.catalogue.folders import added_folders
from chatui.engines.worker import load_model
from support.model_files import (
    LLAMA_8B,
    SHARDS,
    described,
    gguf_start,
    model_files,
    put_in_hub_cache,
    put_in_ollama,
    write_files,
)
from support.picker import picker
from support.snapshots import assert_as_stored


@pytest.fixture
def llamas(hub):
    hub.repos["org/llama-8b"] = described(LLAMA_8B) | {"model.safetensors": b"x"}
    hub.repos["org/llama-GGUF"] = {f"llama-{tag}.gguf": gguf_start() for tag in ("Q8_0", "Q4_K_M", "Q2_K")}
    hub.repos["meta/llama-gated"] = hub.repos["org/llama-8b"]
    hub.gated.add("meta/llama-gated")
    hub.cards = {"org/llama-8b": {"downloads": 1_200_000}, "org/llama-GGUF": {"downloads": 5000}}
    sizes = {"model.safetensors": 16.06, "llama-Q8_0.gguf": 8.5, "llama-Q4_K_M.gguf": 4.9, "llama-Q2_K.gguf": 3.2}
    hub.claimed_sizes = {name: int(size * 1e9) for name, size in sizes.items()}


@pytest.mark.parametrize(("name", "size"), [("picker", (80, 24)), ("picker-wide", (140, 36))])
async def test_the_picker_s_look(tmp_path, llamas, name, size):
    put_in_hub_cache(tmp_path / "hub", "org/tiny-llama", model_files())
    put_in_hub_cache(tmp_path / "hub", "org/half-llama", described(LLAMA_8B))
    async with picker(size=size) as app:
        await app.paste("llama")
        await app.see("1.2M ↓")
        await app.see("115k")
        await app.press("down", "down")
        await app.see("tok/s")
        assert_as_stored(app, name)


async def test_a_newcomer_is_offered_a_small_model_first_without_any_network(hub):
    async with picker() as app:
        await app.see("Qwen3.5-4B")
        assert "Qwen3-30B" not in app.words
        assert hub.requests == []
        await app.press("enter")
        await app.idle()
        assert app.loads[0][0] == "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.mark.parametrize(
    ("fault", "words"),
    [("silent", "Searching the Hub…"), ("stopped", "No Hub search: the connection failed"), ("refusing", "HTTP 403")],
)
async def test_without_search_the_filter_works_and_says_what_is_missing(hub, tmp_path, fault, words):
    put_in_hub_cache(tmp_path / "hub", "org/tiny-chat", model_files())
    hub.silent, hub.searches = fault == "silent", False
    if fault == "stopped":
        hub.stop()
    async with picker(loader=load_model) as app:
        await app.paste("tnycht")
        await app.see(words)
        await app.press("enter")
        await app.idle()
        assert app.session.slot.model.name == "org/tiny-chat"


async def test_a_gguf_repository_offers_its_files_and_a_gated_one_says_so(llamas):
    async with picker() as app:
        await app.paste("https://huggingface.co/meta/llama-gated")
        await app.see("gated model. Log in")
        await app.press("ctrl+u")
        await app.paste("https://huggingface.co/org/llama-GGUF/tree/main")
        await app.press("enter")
        await app.see("llama-Q2_K.gguf 3.2 GB ❯ llama-Q4_K_M.gguf a good balance 4.9 GB llama-Q8_0.gguf")
        await app.press("up", "enter")
        await app.until(lambda: app.loads)
        assert app.loads[0][0] == "org/llama-GGUF:Q2_K"


@pytest.mark.parametrize(
    ("key", "loaded"), [("enter", ("int4", 8192, False)), ("y", ("none", None, True)), ("escape", None)]
)
async def test_what_cannot_fit_is_asked_about_first(llamas, key, loaded):
    async with picker(flags={"quant": "none"}) as app:
        await app.paste("org/llama-8b")
        await app.see("too large")
        await app.press("enter")
        await app.see("only 8.0 GB is free. It would fit in 6.")
        await app.press(key)
        await app.idle()
        assert [(one.quant, one.context, one.ignore_memory) for _, one in app.loads] == [loaded] * bool(loaded)


async def test_the_precision_and_the_context_are_chosen_before_the_load(tmp_path):
    put_in_hub_cache(tmp_path / "hub", "org/tiny", model_files(max_position_embeddings=32768))
    async with picker() as app:
        await app.see("● int8")
        await app.press("tab", "ctrl+t")
        await app.see("Memory at 16,384 tokens")
        await app.press("enter")
        await app.idle()
        assert [(name, one.quant, one.context) for name, one in app.loads] == [("org/tiny", "int4", 16384)]


async def test_the_chat_goes_on_during_a_download_which_can_be_cancelled_and_taken_up_again(hub):
    hub.repos["org/new"] = model_files(padding=3_000_000)
    hub.held.add(SHARDS[1])
    async with picker("old") as app:
        await app.paste("org/new")
        await app.press("enter")
        await app.see("5 MB of 9 MB")
        await app.say("hi")
        assert app.contents == ["hi", "Still here."]
        await app.click("✕")
        hub.release.set()
        await app.see("is cancelled")
        await app.press("ctrl+l")
        await app.see("org/new incomplete")
        await app.press("enter")
        await app.see("org/new is downloaded")
        assert (hub.downloads.count(SHARDS[0]), [name for name, _ in app.loads]) == (1, ["old"])
        await app.press("ctrl+l")
        await app.see("❯ org/new")


async def test_only_a_hub_model_is_deleted_and_only_after_a_yes(tmp_path):
    put_in_hub_cache(tmp_path / "hub", "org/tiny", model_files())
    put_in_ollama(tmp_path / ".ollama/models", "registry.ollama.ai/library/llama3/8b", gguf_start())
    async with picker() as app:
        await app.press("ctrl+d")
        await app.see("Delete org/tiny")
        await app.press("n", "down", "ctrl+d")
        assert (len(models_on_disk()), "Delete" in app.words) == (2, False)
        await app.press("up", "ctrl+d", "y")
        await app.until(lambda: "org/tiny" not in app.words)
        assert [model.label for model in models_on_disk()] == ["llama3:8b"]


async def test_the_browser_opens_models_and_adds_folders_with_any_name(tmp_path):
    folder = write_files(tmp_path / "[bold]store" / "a[0] [x \x1b[2J", model_files())
    async with picker() as app:
        await app.press("ctrl+o")
        await app.see("[bold]store/")
        await app.send("store")
        await app.see("a[0] [x ␛[2J")
        await app.press("up", "enter")
        await app.see("Your folders")
        assert added_folders() == [folder.parent]
        await app.press("enter")
        await app.idle()
        assert app.loads[0][0] == str(folder)
        await app.press("ctrl+l")
        await app.see("Your folders")
        await app.press("up", "ctrl+d", "y")
        assert (added_folders(), folder.exists()) == ([], True)


async def test_a_checkpoint_s_code_runs_only_once_it_is_chosen(tmp_path):
    code = b"import torch\nclass Net(torch.nn.Module):\n    def forward(self, ids): ...\n"
    run = write_files(tmp_path / "run", {"step_1.pt": b"x", "model.py": code})
    async with picker() as app:
        await app.paste("./run/step_1.pt")
        await app.press("enter")
        await app.see("will run on your machine")
        await app.press("down", "enter")
        await app.send("bytes")
        assert app.loads == []
        await app.press("up", "enter")
        await app.idle()
        assert [(name, one.code, one.tokenizer) for name, one in app.loads] == [
            (f"{run}/step_1.pt", f"{run}/model.py:Net", "bytes")
        ]


async def test_a_typed_path_may_hold_a_tilde_spaces_and_accents_and_is_never_looked_up(hub, tmp_path):
    folder = write_files(tmp_path / "My Models" / "tiny é", model_files())
    async with picker(loader=load_model, flags={"max_tokens": 2}) as app:
        await app.send("./missing")
        await app.see("There is no file or folder at ./missing")
        await app.press("ctrl+l")
        await app.send("~/My Models/tiny é")
        await app.say("hi")
        assert app.last.generation.model == str(folder)
    assert (hub.requests, list(tmp_path.rglob("~"))) == ([], [])


async def test_enter_before_the_hub_has_answered_loads_the_model_once_it_has(hub):
    hub.repos["org/new"] = model_files()
    async with picker() as app:
        await app.send("org/new")
        await app.see("new is ready")
        assert [name for name, _ in app.loads] == ["org/new"]


@pytest.mark.parametrize("size", [(80, 24), (140, 36)])
@pytest.mark.parametrize(
    ("config", "dropped", "words"),
    [
        ({}, "tokenizer", "It has no tokenizer."),
        ({"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "code.Model"}}, "none", "needs its own Python"),
    ],
)
async def test_what_a_load_would_refuse_is_said_in_place_of_an_estimate(hub, size, config, dropped, words):
    files = described(LLAMA_8B | config) | {"model.safetensors": b"x"}
    hub.repos["org/odd"] = {name: data for name, data in files.items() if not name.startswith(dropped)}
    async with picker(size=size) as app:
        await app.paste("org/odd")
        await app.see(words)
        assert not any(word in app.words for word in ("tok/s", "native", "transformers", "enter download"))
        await app.press("enter")
        await app.idle()
        assert (app.loads, list(models_on_disk())) == ([], [])
