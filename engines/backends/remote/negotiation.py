"""Changing a refused request, for as long as the refusal is over something that the chat can do without."""

import re
from typing import Any

from chatui.engines.backends.remote import payload
from chatui.engines.backends.remote.budget import Budget, can_leave_out_more
from chatui.engines.backends.remote.errors import Refused, TooLong
from chatui.engines.backends.remote.model_list import ServedModel
from chatui.engines.core.messages import Request
from chatui.engines.core.options import Sampling
from chatui.engines.text.prompt import shapes
from chatui.engines.text.truncation import prompt_budget

_ESSENTIAL = ("model", "messages", "stream")
_LOGPROBS = {"logprobs", "top_logprobs"}
_LIMITS = {"max_tokens", "max_completion_tokens"}
_EXTRAS = {*_LOGPROBS, "stream_options", "return_progress", "reasoning_content"}
"""The user chose none of these, and their values never vary, so a refusal of one is remembered."""
_ABOUT_ROLES = re.compile(r"roles? must alternate|system (role|message|prompt)|support '?system", re.IGNORECASE)


class Negotiation:
    """One reply's tries. `refused` holds the fields that this server is known to refuse, and is added to."""

    def __init__(
        self, served: ServedModel, budget: Budget, refused: set[str], request: Request, sampling: Sampling, seed: int
    ) -> None:
        self._served, self._budget, self._refused = served, budget, refused
        self._request, self._sampling, self._seed = request, sampling, seed
        self._without = set(refused)
        self._shape = 0
        self.messages, self.left_out = budget.fitted(request.messages)
        self._notices: list[str] = []

    def body(self) -> dict[str, Any]:
        messages = list(shapes(self.messages))[self._shape][0]
        body = payload.build_body(
            self._served.id, self._served.server, messages, self._request, self._sampling, self._seed
        )
        if "max_tokens" in body and "max_tokens" in self._without:
            body["max_completion_tokens"] = body["max_tokens"]
        if "reasoning_content" in self._without:
            body["messages"] = payload.wire_messages(messages, "")
        return {key: value for key, value in body.items() if key not in self._without}

    def accepted(self) -> list[str]:
        """The server took the last try. Answers with what the user should know."""
        self._refused |= self._without & _EXTRAS
        if "max_completion_tokens" in self.body():
            self._refused.add("max_tokens")
        return [*self._notices, *list(shapes(self.messages))[self._shape][1]]

    def concede(self, refusal: Refused) -> bool:
        """Answers whether there is anything left to try."""
        if isinstance(refusal, TooLong):
            return self._shorten(refusal)
        body = self.body()
        if _ABOUT_ROLES.search(refusal.said) and self._shape + 1 < len(list(shapes(self.messages))):
            self._shape += 1
            return True
        sent = {*body, *(key for message in body["messages"] for key in message if key == "reasoning_content")}
        blamed = _named_fields(sent, refusal.said)
        if not blamed and refusal.status in (400, 422):
            blamed = sent & _EXTRAS
        self._without |= blamed
        if missed := sorted(blamed - _LIMITS - (_EXTRAS - _LOGPROBS)):  # chatui holds the token limit itself.
            self._notices.append(f"The server refused {', '.join(missed)}, so this reply is made without that.")
        return bool(blamed)

    def _shorten(self, refusal: TooLong) -> bool:
        budget, limit = self._budget, self._sampling.max_tokens or 0
        context = refusal.context or budget.context
        prompt_tokens = refusal.prompt_tokens or budget.tokens(self.messages)
        prompt_fits = not context or prompt_tokens <= prompt_budget(context)
        if limit and prompt_fits and _LIMITS & self.body().keys():  # The limit may be what takes it over.
            self._without |= _LIMITS
            return True
        can_shorten = can_leave_out_more(self._request.messages, self.left_out)
        if can_shorten or refusal.context:
            budget.learn_from(refusal, self.messages)
        if can_shorten:
            self.messages, self.left_out = budget.fitted(self._request.messages, self.left_out + 1)
        return can_shorten


def _named_fields(sent: set[str], said: str) -> set[str]:
    """The optional fields that a refusal names. One that lists them all only repeats the request."""
    if '"role"' in said or "'role'" in said:
        said = re.split("[\"'](?:input|body)[\"']: ?{", said)[0]
    named = {key for key in sent if key not in _ESSENTIAL and re.search(rf"\b{key}\b", said, re.IGNORECASE)}
    return named | _LOGPROBS if named & _LOGPROBS else named
