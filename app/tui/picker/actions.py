"""What Enter, Tab and Ctrl+T do to a row."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chatui.app.store.records import Value
from chatui.app.tui.picker.items import Facts, Item
from chatui.app.tui.picker.questions import TooLarge, quant_setting
from chatui.app.tui.picker.views.repo_files import RepoFiles
from chatui.app.tui.toolkit.line import Hint
from chatui.engines.core.options import SMALLEST_CONTEXT
from chatui.engines.formats.gguf.files import gguf_models
from chatui.engines.planning.estimates import choices, expected, wanted_context
from chatui.engines.planning.guard import shortfall
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.names import downloaded

if TYPE_CHECKING:
    from chatui.app.tui.picker.dialog import ModelPicker


def hints(picker: ModelPicker, item: Item) -> list[Hint]:
    if item.name in picker.downloads.running:
        return []
    facts = picker.knowledge.facts(item)
    verb = item.verb or (
        "see its files" if _offers_files(item, facts) else "download" if _is_to_fetch(item) else "load"
    )
    tuning = [("tab", "precision", "tab")] * (len(_quants(picker, item)) > 1) + [("^t", "context", "ctrl+t")]
    return [("enter", verb, "enter"), *tuning * bool(facts.profile.sizes)]


def take(picker: ModelPicker, item: Item, *, was_awaited: bool = False) -> None:
    if item.action:
        item.action()
        return
    if item.name in picker.downloads.running:
        return
    facts = picker.knowledge.facts(item)
    if item.hub and _is_to_fetch(item) and (facts.is_pending or facts.fault):
        if not was_awaited:  # The user may have logged in, or be back on the network, since the fault.
            picker.ask_again(item)
            picker.awaited = item
            return
        if not facts.size:
            return
    if facts.repo and _offers_files(item, facts):
        picker.enter(RepoFiles(picker, facts.repo))
    elif facts.profile.reason and not facts.profile.engine:
        picker.say("None of chatui's engines runs this model.")
    else:
        _fit_then_go(picker, item, facts)


def next_quant(picker: ModelPicker, item: Item) -> None:
    machine, profile = picker.knowledge.machine(), picker.knowledge.facts(item).profile
    if machine and (present := expected(profile, machine, picker.knowledge.options(item.name))):
        quants = _quants(picker, item)
        place = quants.index(present.quant) if present.quant in quants else -1
        picker.choose_setting(item.name, "quant", quant_setting(quants[(place + 1) % len(quants)]))


def next_context(picker: ModelPicker, item: Item) -> None:
    """Doubles it, and after the longest starts from the shortest."""
    profile = picker.knowledge.facts(item).profile
    if profile.sizes:
        context = wanted_context(profile, picker.knowledge.options(item.name))
        longest = min(profile.context or context, 1 << 20)
        following = min(2 * context, longest) if context < longest else min(SMALLEST_CONTEXT, longest)
        picker.choose_setting(item.name, "context", max(following, 16))


def _fit_then_go(picker: ModelPicker, item: Item, facts: Facts) -> None:
    def go(settings: dict[str, Value]) -> None:
        picker.knowledge.chosen.setdefault(item.name, {}).update(settings)
        if _is_to_fetch(item) and picker.session.slot.name:  # The present model stays, and the chat goes on.
            picker.keep_settings(item.name)
            picker.close()
            picker.downloads.start(item.name)
        else:
            picker.load(item.name)

    machine, options = picker.knowledge.machine(), picker.knowledge.options(item.name)
    if machine and not options.ignore_memory and (lack := shortfall(facts.profile, machine, options)):
        picker.app.push_screen(TooLarge(f"{item.label} {lack[0]}", lack[1], go))
    else:
        go({})


def _quants(picker: ModelPicker, item: Item) -> list[str]:
    machine, knowledge = picker.knowledge.machine(), picker.knowledge
    return (
        [one.quant for one in choices(knowledge.facts(item).profile, machine, knowledge.options(item.name))]
        if machine
        else []
    )


def _is_to_fetch(item: Item) -> bool:
    if item.local:
        return item.local.place == HUGGING_FACE and not item.local.complete
    return item.hub is not None and downloaded(item.hub) is None


def _offers_files(item: Item, facts: Facts) -> bool:
    is_bare = item.hub is not None and not item.hub.tag
    return bool(is_bare and facts.repo and facts.format.startswith("GGUF") and gguf_models(facts.repo.files))
