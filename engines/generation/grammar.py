"""Constrained decoding with llguidance: an answer keeps to its schema or regex, and a call to its tool's schema."""

from collections.abc import Mapping, Sequence

import numpy as np
from llguidance import LLMatcher

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Request
from chatui.engines.core.tools import Tool
from chatui.engines.generation.grammar_compiler import GrammarCompiler
from chatui.engines.generation.top_k import Floats
from chatui.engines.text.lark import SPACE, Lark, either, literal
from chatui.engines.text.stream import TextStream
from chatui.engines.text.tools.formats import ToolFormat

_ERROR_PREFIXES = ("failed to compile JSON schema: ", "error: ")


class Grammar:
    """The logits processor of one reply. A call's grammar takes over once `output` has seen the call begin."""

    def __init__(
        self, compiler: GrammarCompiler, request: Request, output: TextStream, tags: Mapping[str, str]
    ) -> None:
        """`tags` are those with which the model may open and close its reasoning."""
        self._compiler, self._output = compiler, output
        self.notices: list[str] = []
        self._matcher: LLMatcher | None = None
        callable_tools = [tool for tool in request.tools if tool.name in (request.required_tools or (tool.name,))]
        self._for_calls = self._call_matcher(output.calls.format, callable_tools) if output.calls else None
        if request.is_constrained:
            self._matcher = compiler.matcher(lambda lark: _reply(lark, request, output, tags))
            if self._matcher.is_error():
                subject = "regex" if request.regex else "schema"
                raise ChatuiError(f"The {subject} cannot be enforced: {_cause(self._matcher)}. Change that part of it.")

    @property
    def end_ids(self) -> frozenset[int]:
        """They end a text that is complete but could go on, so they hold even with `ignore_eos`."""
        return self._compiler.end_ids if self._matcher else frozenset()

    @property
    def is_complete(self) -> bool:
        return self._matcher is not None and self._matcher.is_stopped()

    def resume(self, ids: Sequence[int]) -> None:
        if self._matcher and not self._matcher.consume_tokens(list(ids)) and not self._has_call:
            raise ChatuiError("The start of this reply does not keep to the schema or regex. Retry the whole reply.")
        self._follow_call()

    def apply(self, logits: Floats) -> Floats:
        if not (matcher := self._matcher):
            return logits
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        self._check(matcher)
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        masked: Floats = np.where(allowed, logits, np.float32(-np.inf))
        return masked

    def add(self, token: int) -> None:
        """After `output` has seen it."""
        if self._matcher:
            self._matcher.consume_token(token)
        self._follow_call()
        if self._matcher:
            self._check(self._matcher)

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def allowed_start(self, drafts: list[int]) -> list[int]:
        return drafts[: self._matcher.validate_tokens(drafts)] if self._matcher and drafts else drafts

    @property
    def _has_call(self) -> bool:
        calls = self._output.calls
        return calls is not None and (calls.open_call is not None or bool(self._output.tool_calls))

    def _follow_call(self) -> None:
        """The opening's last token may reach into the call. If it began badly, the call is left to the parser."""
        if (matcher := self._for_calls) and (calls := self._output.calls) and self._has_call:
            self._for_calls = self._matcher = None
            begun = self._compiler.vocabulary.greedy_tokenize(calls.open_call or "")
            if not self._output.tool_calls and matcher.consume_tokens(begun):
                self._matcher = matcher

    def _call_matcher(self, tool_format: ToolFormat, tools: Sequence[Tool]) -> LLMatcher | None:
        def matcher_for(offered: Sequence[Tool]) -> LLMatcher:
            return self._compiler.matcher(lambda lark: tool_format.grammar(lark, offered))

        if not (matcher := matcher_for(tools)).is_error():
            return matcher
        tool, matcher = next(((one, own) for one in tools if (own := matcher_for([one])).is_error()), (None, matcher))
        subject = f"The schema of {tool.name}" if tool else "The tools' schemas"
        self.notices.append(f"{subject} cannot be enforced ({_cause(matcher)}), so calls are not held to any schema.")
        return None

    def _check(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            raise ChatuiError(f"The grammar failed: {_cause(matcher)}. Try a simpler schema or regex.")


def _reply(lark: Lark, request: Request, output: TextStream, tags: Mapping[str, str]) -> str:
    """Free reasoning, and then the answer or a call."""
    starts, ends = output.format.answer_starts, output.format.answer_ends
    answers = []
    if calls := output.calls:
        names = request.required_tools or [tool.name for tool in request.tools]
        bare_openings = [opening for opening in calls.bare_openings if opening.endswith(tuple(f'"{n}"' for n in names))]
        openings = [*map(lark.markup, calls.format.openings), *map(literal, bare_openings)]
        answers.append(f"{either(openings)} /(?s:.+)/")
    if request.required_tools:
        (bare,) = answers
    else:
        text = lark.regex(request.regex) if request.schema is None else lark.json(request.schema)
        bare = f"{text} {either(map(lark.markup, ends))}?" if ends else text
        answers.append(f"{either(map(lark.markup, starts))} {bare}" if starts else bare)
    answer = either(answers)

    def after_reasoning(closing: str) -> str:
        return f"{lark.text_until(closing)} {SPACE} {bare if closing in starts else answer}"

    if output.reasoning_end:
        return after_reasoning(output.reasoning_end)
    return either([answer, *(f"{lark.markup(opening)} {after_reasoning(end)}" for opening, end in tags.items())])


def _cause(matcher: LLMatcher) -> str:
    """llguidance's message, without the grammar that it quotes."""
    lines = matcher.get_error().splitlines() or [""]
    causes = (line.partition(prefix)[2] for prefix in _ERROR_PREFIXES for line in lines)
    cause = next(filter(None, causes), lines[0]).partition(". Enable")[0]
    return cause.replace("Unimplemented keys", "unsupported keywords")[:300].rstrip(".")
