"""A token's likeliest alternatives, as bars."""

from itertools import pairwise

from chatui.app.store.records import Candidate, SampledToken
from chatui.app.tui.chatlog.tokens import HEAT_STYLES, Inspection, percent, probability, token_label
from chatui.app.tui.toolkit.canvas import Canvas
from chatui.app.tui.toolkit.rows import BLANK, Row, Span, bar, joined, spread, styled


def candidates_of(token: SampledToken) -> list[Candidate]:
    """The likeliest tokens, and the sampled one if it is not among them."""
    candidates = list(token.candidates)
    if token.logprob is not None and all(candidate.id != token.id for candidate in candidates):
        candidates.append(Candidate(token.id, token.text, token.logprob))
    return candidates


class CandidateList(Canvas):
    """Replaces the composer while a reply is inspected."""

    def __init__(self) -> None:
        super().__init__()
        self.inspection: Inspection | None = None
        self._token: SampledToken | None = None
        self._index = 0

    @property
    def chosen(self) -> Candidate | None:
        candidates = self._candidates()
        return candidates[self._index] if candidates else None

    def choose(self, index: int) -> None:
        if candidates := self._candidates():
            self._index = index % len(candidates)

    def step(self, direction: int) -> None:
        if candidates := self._candidates():
            self._index = (self._index + direction) % len(candidates)

    def _candidates(self) -> list[Candidate]:
        if not self.inspection:
            return []
        token = self.inspection.token
        candidates = candidates_of(token)
        if token is not self._token:
            self._token = token
            self._index = next((at for at, candidate in enumerate(candidates) if candidate.id == token.id), 0)
        return candidates

    def draw(self, width: int, height: int) -> list[Row]:
        if not (inspection := self.inspection):
            return []
        token, candidates = inspection.token, self._candidates()
        place = Span(f"Token {inspection.position + 1:,} of {len(inspection.tokens):,}", "bold")
        legend = [Span(f" <{below:.0%} ", style) for (below, _), (_, style) in pairwise(HEAT_STYLES)]
        rows = [spread(joined([place, Span(f"id {token.id}", "muted")]), legend, width)]
        first = max(self._index - (height - 2), 0)
        for index, candidate in enumerate(candidates[first:], first):
            chosen, sampled, share = index == self._index, candidate.id == token.id, probability(candidate.logprob)
            row = (
                Span("❯ " if chosen else "  ", "accent bold"),
                *spread([Span(token_label(candidate.text), "bold" if chosen else "")], BLANK, 18),
                Span(f"{percent(share):>6} ", "muted"),
                Span(bar(share, max(width - 36, 1)), "accent" if chosen else "muted"),
                Span(" sampled" if sampled else "", "muted"),
            )
            rows.append(styled(row, "", f"candidate {index}"))
        return rows
