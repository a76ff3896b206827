"""How one reply's tokens are read and held to form: its text stream, its end tokens and its grammar."""

from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from chatui.engines.core.messages import Prompt, Request
from chatui.engines.text.earlier_reasoning import reasoning_tag
from chatui.engines.text.special_tokens import REASONING_TAGS, TURN_ENDS
from chatui.engines.text.stream import TextStream, TokenStream
from chatui.engines.text.template import ChatTemplate
from chatui.engines.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # A plain reply imports none of these.
    from chatui.engines.generation.grammar import Grammar
    from chatui.engines.generation.grammar_compiler import GrammarCompiler
    from chatui.engines.text.tools.splitter import CallSplitter


class ReplyOutput(NamedTuple):
    stream: TokenStream
    end_ids: frozenset[int]
    grammar: "Grammar | None"


class ReplyOutputs:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compilers: dict[frozenset[int], GrammarCompiler] = {}  # By the end tokens.

    def for_reply(
        self, request: Request, template: ChatTemplate, prompt: Prompt, model_end_ids: frozenset[int]
    ) -> ReplyOutput:
        controls, output_format = self._tokenizer.controls, template.output_format
        calls = _call_splitter(request, template)
        ends = [*(end for end in TURN_ENDS if end in template.source), *output_format.turn_ends, *template.stops]
        ends += calls.format.turn_ends if calls else ()
        end_ids = model_end_ids | {controls[end] for end in ends if end in controls}
        end_ids -= {controls[tag] for tag in output_format.reasoning.values() if tag in controls}
        # A model without a token for the end of a turn spells it out, as byte models do.
        spelled = [end for end in ends if end not in controls and not request.ignore_eos]
        if request.ignore_eos:
            output_format = replace(output_format, answer_ends=())
        tags = self._reasoning_tags(request, template)
        may_reason = not template.is_plain and bool(
            not request.is_constrained or tags or prompt.opened or output_format.answer_starts
        )
        text = TextStream((*request.stop, *spelled), prompt.opened, output_format, may_reason=may_reason, calls=calls)
        grammar = self._grammar(request, text, end_ids, tags) if calls or request.is_constrained else None
        return ReplyOutput(
            TokenStream(self._tokenizer, text, prompt.ids if template.is_plain else ()), end_ids, grammar
        )

    def _reasoning_tags(self, request: Request, template: ChatTemplate) -> dict[str, str]:
        """Those that a grammar lets this model write. Another family's may well be the start of an answer."""
        if template.is_plain or (request.thinking is False and template.can_switch_thinking):
            return {}
        tag = reasoning_tag(template, self._tokenizer.controls)
        return {**template.output_format.reasoning, **({tag: REASONING_TAGS[tag]} if tag else {})}

    def _grammar(self, request: Request, text: TextStream, end_ids: frozenset[int], tags: dict[str, str]) -> "Grammar":
        from chatui.engines.generation.grammar import Grammar
        from chatui.engines.generation.grammar_compiler import GrammarCompiler

        if end_ids not in self._compilers:
            self._compilers[end_ids] = GrammarCompiler(self._tokenizer, self._vocab_size, end_ids)
        return Grammar(self._compilers[end_ids], request, text, tags)


def _call_splitter(request: Request, template: ChatTemplate) -> "CallSplitter | None":
    if not request.tools:
        return None
    from chatui.engines.text.tools.splitter import CallSplitter

    return CallSplitter(template.tool_support.format, request.tools)
