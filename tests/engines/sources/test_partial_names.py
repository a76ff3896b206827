"""A part of a local model's name, when nothing has that exact name."""

import pytest

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.progress import Monitor
from chatui.engines.sources.hub import repos
from chatui.engines.sources.hub.client import HubUnreachable, NotOnTheHub
from chatui.engines.sources.locate import locate
from support.model_files import model_files, put_in_hub_cache


class Downloading(Exception):
    pass


@pytest.fixture
def hub_says(tmp_path, monkeypatch):
    """What the Hub raises for every name, or None if it has them all."""
    answer = [NotOnTheHub("There is no such model.")]

    def look_up(repo, monitor):
        if answer[0]:
            raise answer[0]

    def download(model, *_):
        look_up(model.repo, None)
        raise Downloading(model.repo)

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(repos, "look_up", look_up)
    monkeypatch.setattr("chatui.engines.sources.names._download", download)
    for repo in ("org/Wren-1B", "org/Wren-1B-Instruct", "other/distil-tern"):
        put_in_hub_cache(tmp_path / "hub", repo, model_files())
    return answer


@pytest.mark.parametrize(
    ("part", "whole"),
    [("tern", "other/distil-tern"), ("INSTR", "org/Wren-1B-Instruct"), ("wren-1b", "org/Wren-1B")],
)
def test_a_unique_part_opens_its_model_and_says_so(part, whole, hub_says):
    events = []
    assert locate(part, Monitor(events.append), or_part=True).name == whole
    assert f"Using {whole}" in events[-1].text


def test_a_part_of_several_lists_them(hub_says):
    with pytest.raises(ChatuiError, match="org/Wren-1B, org/Wren-1B-Instruct"):
        locate("wren", or_part=True)


def test_an_exact_name_on_the_hub_comes_first(hub_says):
    hub_says[0] = None
    with pytest.raises(Downloading, match="tern"):
        locate("tern", or_part=True)


def test_offline_only_a_name_without_an_owner_counts_as_a_part(hub_says):
    hub_says[0] = HubUnreachable("The Hub is away.", "away")
    assert locate("tern", or_part=True).name == "other/distil-tern"
    with pytest.raises(HubUnreachable):
        locate("other/distil", or_part=True)
