"""What Enter, Tab, Ctrl+T, Ctrl+R and Ctrl+D do to a row."""

from collections.abc import Callable

from chatui.app.store.records import Value
from chatui.app.tui.picker.downloads import DownloadBar
from chatui.app.tui.picker.items import Item, ModelFacts
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.picker.questions import quant_setting, removal_of, too_large
from chatui.app.tui.picker.views.repo_files import RepoFilesView
from chatui.app.tui.picker.views.view import Navigator
from chatui.app.tui.toolkit.input_dialog import ConfirmDialog
from chatui.app.tui.toolkit.line import Hint
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.options import SMALLEST_CONTEXT
from chatui.engines.formats.gguf.files import gguf_models
from chatui.engines.planning.estimates import choices, expected_plan
from chatui.engines.planning.guard import shortfall
from chatui.engines.planning.planner import wanted_context
from chatui.engines.sources.catalogue.places import HUGGING_FACE
from chatui.engines.sources.names import downloaded

_LONGEST_CONTEXT = 1 << 20
_SHORTEST_CONTEXT = 16


class RowActions:
    def __init__(
        self,
        info: ModelInfo,
        downloads: DownloadBar,
        navigator: Navigator,
        download: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self._info = info
        self._downloads = downloads
        self._navigator = navigator
        self._download = download
        self._warn = warn
        self.awaited: Item | None = None
        """Enter was pressed on this row before the Hub had answered about it."""

    def hints(self, item: Item) -> list[Hint]:
        if item.name in self._downloads.running:
            return [("^d", "cancel", "ctrl+d")]
        facts = self._info.facts(item)
        is_refused = facts.refusal and _needs_download(item)
        hints = [] if is_refused else [("enter", _verb(item, facts), "enter")]
        if facts.profile.sizes and not facts.refusal:
            if len(self._quants(item)) > 1:
                hints.append(("tab", "precision", "tab"))
            hints.append(("^t", "context", "ctrl+t"))
        if self._info.draft_offer(item):
            hints.append(("^r", "draft", "ctrl+r"))
        if removal := removal_of(item):
            hints.append(("^d", removal.verb, "ctrl+d"))
        return hints

    def choose(self, item: Item) -> None:
        if item.action:
            item.action()
            return
        if item.name in self._downloads.running:
            return
        facts = self._info.facts(item)
        if _lacks_hub_answer(item, facts):
            self._info.ask_again(item)  # Since an error, the user may have logged in or be back on the network.
            self.awaited = item
        else:
            self._open(item, facts)

    def resume_awaited(self) -> None:
        """Finish what Enter began, once the Hub has answered."""
        if not (item := self.awaited) or (facts := self._info.facts(item)).is_pending:
            return
        self.awaited = None
        if facts.size or not _lacks_hub_answer(item, facts):
            self._open(item, facts)

    def set_quant(self, item: Item, quant: str) -> None:
        self._navigator.choose_setting(item.name, "quant", quant_setting(quant))

    def next_quant(self, item: Item) -> None:
        machine, profile = self._info.machine(), self._info.facts(item).profile
        if machine and (present := expected_plan(profile, machine, self._info.options(item.name))):
            quants = self._quants(item)
            index = quants.index(present.quant) if present.quant in quants else -1
            self.set_quant(item, quants[(index + 1) % len(quants)])

    def next_context(self, item: Item) -> None:
        """Doubles the context, and wraps around after the model's longest."""
        profile = self._info.facts(item).profile
        if profile.sizes:
            context = wanted_context(profile, self._info.options(item.name))
            longest = min(profile.context or context, _LONGEST_CONTEXT)
            following = min(2 * context if context < longest else SMALLEST_CONTEXT, longest)
            self._navigator.choose_setting(item.name, "context", max(following, _SHORTEST_CONTEXT))

    def toggle_draft(self, item: Item) -> None:
        if offer := self._info.draft_offer(item):
            is_on = self._info.options(item.name).draft == offer.name
            self._navigator.choose_setting(item.name, "draft", "none" if is_on else offer.name)

    def remove(self, item: Item) -> None:
        if item.name in self._downloads.running:
            self._downloads.cancel(item.name)
            return
        if not (removal := removal_of(item)):
            return

        def confirmed() -> None:
            try:
                removal.run()
                self._navigator.rescan()
            except ChatuiError as error:
                self._warn(str(error))

        self._navigator.open_dialog(ConfirmDialog(removal.title, removal.question, removal.verb, confirmed))

    def _open(self, item: Item, facts: ModelFacts) -> None:
        if facts.repo and _offers_files(item, facts):
            self._navigator.enter(RepoFilesView(facts.repo))
        elif facts.profile.reason and not facts.profile.engine:
            self._warn("None of chatui's engines runs this model.")
        elif facts.refusal and _needs_download(item):
            self._warn(facts.refusal)
        else:
            self._load_if_it_fits(item, facts)

    def _load_if_it_fits(self, item: Item, facts: ModelFacts) -> None:
        def load(settings: dict[str, Value]) -> None:
            self._info.chosen.setdefault(item.name, {}).update(settings)
            if _needs_download(item):
                self._download(item.name)
            else:
                self._navigator.load(item.name)

        machine, options = self._info.machine(), self._info.options(item.name)
        if machine and not options.ignore_memory and (lack := shortfall(facts.profile, machine, options)):
            problem, alternative = lack
            self._navigator.open_dialog(too_large(f"{item.label} {problem}", alternative, load))
        else:
            load({})

    def _quants(self, item: Item) -> list[str]:
        if not (machine := self._info.machine()):
            return []
        return [one.quant for one in choices(self._info.facts(item).profile, machine, self._info.options(item.name))]


def _verb(item: Item, facts: ModelFacts) -> str:
    if item.verb:
        return item.verb
    if _offers_files(item, facts):
        return "see its files"
    return "download" if _needs_download(item) else "load"


def _needs_download(item: Item) -> bool:
    if item.local:
        return item.local.place == HUGGING_FACE and not item.local.complete
    return item.hub is not None and downloaded(item.hub) is None


def _lacks_hub_answer(item: Item, facts: ModelFacts) -> bool:
    return item.hub is not None and _needs_download(item) and (facts.is_pending or bool(facts.fault))


def _offers_files(item: Item, facts: ModelFacts) -> bool:
    """Whether the row is a GGUF repository from which no file is chosen yet."""
    if item.hub is None or item.hub.tag or facts.repo is None:
        return False
    return facts.format.startswith("GGUF") and bool(gguf_models(facts.repo.files))
