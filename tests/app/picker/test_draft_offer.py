import pytest

from chatui.engines.sources.catalogue.folders import add_folder
from support.families import save_case
from support.model_files import LLAMA_8B, described
from support.picker import picker


@pytest.mark.parametrize("size", [(80, 24), (140, 36)])
async def test_a_small_model_on_disk_is_offered_and_the_choice_reaches_the_load(tmp_path, size):
    save_case(tmp_path / "mine" / "large", "llama", num_hidden_layers=12, intermediate_size=512)
    save_case(tmp_path / "mine" / "small", "llama", num_hidden_layers=1)
    add_folder(tmp_path / "mine")
    async with picker(size=size) as app:
        await app.paste("large")
        await app.see("□ Draft with")
        assert "on disk" in app.words
        await app.press("ctrl+r")
        await app.see("■ Draft with")
        await app.press("enter")
        await app.idle()
        assert app.loads[0][1].draft == str(tmp_path / "mine" / "small")


async def test_a_sibling_on_the_hub_is_offered_with_its_size_and_can_be_turned_off_again(hub):
    hub.repos["org/Llama-3-8B"] = described(LLAMA_8B) | {"model.safetensors": b"x"}
    hub.claimed_sizes = {"model.safetensors": 16_060_000_000}
    async with picker() as app:
        await app.paste("org/Llama-3-8B")
        await app.see("810 MB to download")
        await app.press("ctrl+r", "ctrl+r")
        await app.see("□ Draft with Llama-3.2-1B")
        await app.press("enter")
        await app.idle()
        assert app.loads[0][1].draft == "none"
