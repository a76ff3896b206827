"""The pane that describes the selected row: below the list, or beside it on a wide screen."""

from collections.abc import Callable, Iterator

from chatui.app import formatting
from chatui.app.safe_text import one_line
from chatui.app.tui.picker.downloads import DownloadBar
from chatui.app.tui.picker.items import Item, ModelFacts
from chatui.app.tui.picker.model_info import ModelInfo
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, clipped, gauge, joined, paragraph, spread
from chatui.engines.planning.engine_choice import outside_engine
from chatui.engines.planning.estimates import choices, expected_plan
from chatui.engines.planning.plan import Plan
from chatui.engines.planning.planner import wanted_context

_PARTS_FIT_FROM = 70


class Details(Canvas):
    def __init__(self, info: ModelInfo, downloads: DownloadBar, item: Callable[[], Item | None]) -> None:
        super().__init__()
        self._info, self._downloads, self._item = info, downloads, item

    def draw(self, width: int, height: int) -> list[Row]:
        item, is_beside = self._item(), self.screen.has_class("wide")
        if is_beside:
            rows = self._beside(item, width - 4) if item else []
            return [(Span("│  ", "faint"), *row) for row in (*rows, *[BLANK] * height)]
        rows = self._below(item, width - 3) if item else []
        return [(Span("─" * width, "faint"),), *((Span("  "), *row) for row in rows)]

    def _below(self, item: Item, width: int) -> list[Row]:
        facts = self._info.facts(item)
        summary = joined(
            Span(short, style) for _, _, short, style in _fact_rows(item, facts, self._engine(item, facts)) if short
        )
        head = [clipped(summary, width)] if summary else []
        if problem := facts.fault or facts.refusal:
            return [*head, *paragraph(problem, width, "warn")]
        return [*head, *(self._estimates(item, facts, width, is_roomy=False) or self._about(item, facts, width))]

    def _beside(self, item: Item, width: int) -> list[Row]:
        facts = self._info.facts(item)
        table = [
            clipped([Span(label.ljust(12), "muted"), Span(value, style)], width)
            for label, value, _, style in _fact_rows(item, facts, self._engine(item, facts))
        ]
        problem = facts.fault or facts.refusal
        where = paragraph(str(item.local.path), width, "muted")[:3] if item.local and item.name.startswith("/") else []
        estimates = self._estimates(item, facts, width, is_roomy=True)
        blocks = [
            paragraph(item.label, width, "bold")[:2],
            table,
            paragraph(problem, width, "warn") if problem else [],
            estimates,
            self._about(item, facts, width),
            where,
        ]
        return [row for block in blocks if block for row in (*block, BLANK)]

    def _engine(self, item: Item, facts: ModelFacts) -> str:
        """This machine's GPU may make it another than the model's own."""
        machine, profile = self._info.machine(), facts.profile
        outside = machine and outside_engine(profile.is_gguf, profile.mlx_type, machine, self._info.options(item.name))
        return outside or profile.engine

    def _about(self, item: Item, facts: ModelFacts, width: int) -> list[Row]:
        reason = "" if facts.refusal else facts.profile.reason
        text = "Asking the Hub…" if facts.is_pending and item.hub else item.about or reason
        return paragraph(text, width, "muted") if text else []

    def _estimates(self, item: Item, facts: ModelFacts, width: int, *, is_roomy: bool) -> list[Row]:
        if download := self._downloads.running.get(item.name):
            return [gauge(download.share, width), clipped([Span(download.figures(), "muted")], width)]
        machine, options = self._info.machine(), self._info.options(item.name)
        if machine is None or facts.refusal or (chosen := expected_plan(facts.profile, machine, options)) is None:
            return []
        context = wanted_context(facts.profile, options)
        free = f"{formatting.size(_main_memory(chosen))} free"
        if machine.gpu_memory is not None:
            free += " on the GPU"
        rows = [spread([Span(f"Memory at {context:,} tokens", "muted", "ctrl+t")], [Span(free, "muted")], width)]
        for one in choices(facts.profile, machine, options):
            rows.append(clipped(_estimate_row(one, chosen, width, with_parts=not is_roomy), width))
            if is_roomy:
                rows.append((Span(f"  {_parts(one)}", "muted"),))
        return [*rows, *self._draft_offer(item, width, is_roomy=is_roomy)]

    def _draft_offer(self, item: Item, width: int, *, is_roomy: bool) -> list[Row]:
        if not (offer := self._info.draft_offer(item)):
            return []
        is_on = self._info.options(item.name).draft == offer.name
        mark = Span("■ ", "accent", "ctrl+r") if is_on else Span("□ ", "faint", "ctrl+r")
        label = Span(f"Draft with {one_line(offer.label)}", "" if is_on else "muted", "ctrl+r")
        where = f"{formatting.size(offer.download_bytes)} to download" if offer.download_bytes else "on disk"
        if is_roomy:
            return [
                BLANK,
                clipped([mark, label], width),
                clipped([Span(f"  same replies, sooner; {where}", "muted")], width),
            ]
        return [spread([mark, label], [Span(where, "muted")], width)]


def _fact_rows(item: Item, facts: ModelFacts, engine: str) -> Iterator[tuple[str, str, str, str]]:
    """For each fact: its label, its value, its short form for the one-line summary, and its style."""
    profile, repo = facts.profile, facts.repo
    if count := profile.parameters or (repo.parameters if repo else 0):
        yield "Parameters", formatting.magnitude(count), formatting.magnitude(count), ""
    if facts.size:
        size = formatting.size(facts.size)
        yield "Download" if item.hub else "On disk", size, "" if item.size else size, ""
    if facts.format:
        yield "Format", one_line(facts.format), one_line(facts.format), ""
    if profile.context:
        yield "Context", f"{profile.context:,} tokens", f"{profile.context:,} context", ""
    if profile.has_template:
        yield "Template", "for chat", "chat template", ""
    elif profile.has_template is not None:
        yield "Template", "none", "no chat template", "warn"
    if engine and not facts.refusal:
        yield "Engine", engine, engine, ""
    if licence := one_line(item.licence or (repo.licence if repo else "")):
        yield "Licence", licence, "" if item.repo and item.note else licence, ""
    if repo and repo.downloads:
        yield "Downloads", f"{repo.downloads:,} last month", "", ""
    if repo and repo.gated:
        yield "Access", "gated: accept its terms first", "gated", "warn"


def _main_memory(plan: Plan) -> int:
    """The free bytes that a row's gauge is measured against."""
    gpu_memory = plan.machine.gpu_memory
    return plan.machine.free_bytes if gpu_memory is None else gpu_memory


def _estimate_row(plan: Plan, chosen: Plan, width: int, *, with_parts: bool) -> Row:
    is_chosen = plan.quant == chosen.quant
    style, action = "" if is_chosen else "muted", f"quant {plan.quant}"
    left = [
        Span("● ", "accent", action) if is_chosen else Span("○ ", "faint", action),
        Span(f"{_precision(plan):<8}", style, action),
        Span(f"{formatting.size(plan.total):>8}  ", style, action),
    ]
    share = plan.total / max(_main_memory(plan), 1)
    gauge_style = "accent" if is_chosen else "muted"
    left += gauge(max(share, 0.1), 10, "warn" if share > 1 else gauge_style)
    if with_parts and width >= _PARTS_FIT_FROM:
        left.append(Span(f"  {_parts(plan, short=True)}", "muted"))
    if is_chosen and chosen.fits and chosen.context < plan.context:
        verdict = Span(f"fits {chosen.context:,}", "warn")
    elif not plan.fits:
        verdict = Span("too large", "warn")
    elif plan.place == "split" or not plan.fits_on_gpu:
        verdict = Span("GPU + CPU", "warn")
    else:
        verdict = Span(_speed(plan.tokens_per_s) if plan.tokens_per_s else "fits", style)
    return spread(left, [verdict], width)


def _precision(plan: Plan) -> str:
    if plan.quant != "none":
        return one_line(plan.quant, 8)
    return "16-bit" if plan.bf16 else "32-bit"


def _speed(tokens_per_s: float) -> str:
    """Two digits are more than an estimate is good for."""
    return f"~{float(f'{tokens_per_s:.2g}'):,g} tok/s"


def _parts(plan: Plan, *, short: bool = False) -> str:
    weights, cache = formatting.size(plan.weights), formatting.size(plan.cache)
    return f"{weights} + {cache} cache" if short else f"{weights} of weights, {cache} of cache"
