"""Retrying a refused request: without an optional field, with fewer turns, or with the roles merged."""

import re
from typing import Any

from chatui.engines.backends.remote import payload
from chatui.engines.backends.remote.budget import ContextBudget, can_leave_out_more
from chatui.engines.backends.remote.errors import Refused, TooLong
from chatui.engines.backends.remote.model_list import ServedModel
from chatui.engines.core.messages import Message, Request
from chatui.engines.core.options import Sampling
from chatui.engines.text.prompt import role_fallbacks
from chatui.engines.text.truncation import prompt_budget

_ESSENTIAL = ("model", "messages", "stream", "tools", "response_format", "structured_outputs", "regex")
_LOGPROBS = {"logprobs", "top_logprobs"}
_LIMITS = {"max_tokens", "max_completion_tokens"}
_EXTRAS = {*_LOGPROBS, "stream_options", "return_progress", "reasoning_content"}
"""The user chose none of these, and their values never vary, so a refusal of one is remembered."""
_ABOUT_ROLES = re.compile(r"roles? must alternate|system (role|message|prompt)|support '?system", re.IGNORECASE)


class Negotiation:
    """The attempts at one request. `refused` holds the fields that this server is known to refuse, and is added to."""

    def __init__(
        self,
        served: ServedModel,
        budget: ContextBudget,
        refused: set[str],
        request: Request,
        sampling: Sampling,
        seed: int,
    ) -> None:
        self._served, self._budget, self._refused = served, budget, refused
        self._request, self._sampling, self._seed = request, sampling, seed
        self._omitted = set(refused)
        self._fallback = 0
        self.messages, self.left_out = budget.truncate(request.messages)
        self._notices: list[str] = []

    def body(self) -> dict[str, Any]:
        messages = self._fallbacks()[self._fallback][0]
        body = payload.build_body(
            self._served.id, self._served.server, messages, self._request, self._sampling, self._seed
        )
        if "max_tokens" in body and "max_tokens" in self._omitted:
            body["max_completion_tokens"] = body["max_tokens"]
        if "reasoning_content" in self._omitted:
            body["messages"] = payload.wire_messages(messages, "", self._request.picture_detail)
        return {key: value for key, value in body.items() if key not in self._omitted}

    def accepted(self) -> list[str]:
        """Record that the server accepted the last request. Returns the notices for the user."""
        self._refused |= self._omitted & _EXTRAS
        if "max_completion_tokens" in self.body():
            self._refused.add("max_tokens")
        return [*self._notices, *self._fallbacks()[self._fallback][1]]

    def adapt_to(self, refusal: Refused) -> bool:
        """Change the request as the refusal suggests. Returns whether there is anything left to try."""
        if isinstance(refusal, TooLong):
            return self._shorten(refusal)
        body = self.body()
        if _ABOUT_ROLES.search(refusal.body) and self._fallback + 1 < len(self._fallbacks()):
            self._fallback += 1
            return True
        sent = {*body, *(key for message in body["messages"] for key in message if key == "reasoning_content")}
        blamed = _named_fields(sent, refusal.body)
        if not blamed and refusal.status in (400, 422):
            blamed = sent & _EXTRAS
        self._omitted |= blamed
        if missed := sorted(blamed - _LIMITS - (_EXTRAS - _LOGPROBS)):  # chatui holds the token limit itself.
            self._notices.append(f"The server refused {', '.join(missed)}, so this reply is generated without that.")
        return bool(blamed)

    def _fallbacks(self) -> list[tuple[list[Message], tuple[str, ...]]]:
        return list(role_fallbacks(self.messages))

    def _shorten(self, refusal: TooLong) -> bool:
        budget, limit = self._budget, self._sampling.max_tokens or 0
        context = refusal.context or budget.context
        prompt_tokens = refusal.prompt_tokens or budget.tokens(self.messages)
        prompt_fits = not context or prompt_tokens <= prompt_budget(context)
        if limit and prompt_fits and _LIMITS & self.body().keys():  # The limit may be what takes it over.
            self._omitted |= _LIMITS
            return True
        can_shorten = can_leave_out_more(self._request.messages, self.left_out)
        if can_shorten or refusal.context:
            budget.learn_from(refusal, self.messages)
        if can_shorten:
            self.messages, self.left_out = budget.truncate(self._request.messages, self.left_out + 1)
        return can_shorten


def _named_fields(sent: set[str], response: str) -> set[str]:
    """The optional fields that a refusal names. One that lists them all only repeats the request."""
    if '"role"' in response or "'role'" in response:
        response = re.split("[\"'](?:input|body)[\"']: ?{", response)[0]
    named = {key for key in sent if key not in _ESSENTIAL and re.search(rf"\b{key}\b", response, re.IGNORECASE)}
    return named | _LOGPROBS if named & _LOGPROBS else named
