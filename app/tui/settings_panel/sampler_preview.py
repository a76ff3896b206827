"""Which of a token's candidates the present sampling settings keep."""

from chatui.app.store.records import SampledToken
from chatui.app.tui.chatlog.tokens import percent, token_label
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, bar, paragraph, spread
from chatui.engines.core.options import Sampling
from chatui.engines.generation.sampler_preview import kept_probabilities

SHOWN = 6


def kept_rows(token: SampledToken | None, sampling: Sampling, width: int) -> list[Row]:
    """Always `SHOWN` rows, so that nothing below them moves."""
    if token is None or not token.candidates:
        rows = paragraph("Once there is a reply, this shows which tokens these settings keep.", width, "muted italic")
    else:
        chances = kept_probabilities([(candidate.id, candidate.logprob) for candidate in token.candidates], sampling)
        rows = [
            (
                *spread([Span(token_label(candidate.text), "" if chance else "muted strike")], BLANK, 12),
                Span(" " + bar(chance, width - 19), "accent" if candidate.id == token.id else "muted"),
                Span((percent(chance) if chance else "cut").rjust(6), "muted"),
            )
            for candidate, chance in zip(token.candidates, chances, strict=True)
        ]
    return [*rows, *[BLANK] * SHOWN][:SHOWN]
