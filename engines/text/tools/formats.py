"""How each family marks up its tool calls. One row drives the parser, the grammar and the writing of old calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from chatui.engines.core.tools import Tool, ToolCall
from chatui.engines.text.lark import SPACE, Lark, either
from chatui.engines.text.tools import literals, tagged
from chatui.engines.text.tools.syntax import Harmony, JsonObject, Mistral, Syntax


@dataclass(frozen=True)
class ToolFormat:
    markers: tuple[str, ...]
    """A chat template of this format has all of these."""
    syntax: Syntax
    openings: tuple[str, ...]
    closing: str = ""
    """Without one, a call lasts until the next or the end of the turn."""
    padding: str = ""
    """Inside the tags, and between two calls."""
    as_list: bool = False
    """All of a turn's calls stand in one list."""
    is_single: bool = False
    bare_openings: tuple[str, ...] = ()
    """Before a tool's name, these begin a call without markup, and are part of it. Only at the start of the answer."""
    turn_ends: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    """Markup that may stand between some text and a call."""

    @property
    def is_bare(self) -> bool:
        """Whether a call without markup is the rule."""
        return bool(self.bare_openings) and not self.closing

    @property
    def markup(self) -> tuple[str, ...]:
        """What the parser must see outside a call, although it may be made of special tokens."""
        return *self.openings, self.closing, *self.skipped

    def write(self, calls: Sequence[ToolCall]) -> str:
        bodies = [self.syntax.write(call) for call in calls]
        if self.as_list:
            bodies = [f"[{', '.join(bodies)}]"]
        opening = "" if self.is_bare else self.openings[0]
        return self.padding.join(self.padding.join([opening, body, self.closing]) for body in bodies)

    def grammar(self, lark: Lark, tools: Iterable[Tool]) -> str:
        """Of the rest of the turn, after the first opening."""
        call = lark.rule(either(self.syntax.grammar(lark, tool) for tool in tools))
        body = f'"[" {call} (", " {call})* "]"' if self.as_list else call
        closed = f"{SPACE} {body} {SPACE} {lark.markup(self.closing)}" if self.closing else f"{SPACE} {body}"
        if self.as_list or self.is_single:
            return closed
        several = f"{closed} ({SPACE} {lark.markup(self.openings[0])} {closed})*"
        return either([several, body]) if self.bare_openings else several


_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_MISTRAL = ("[TOOL_CALLS]",)
_LFM2 = ("<|tool_call_start|>",), "<|tool_call_end|>"
_HARMONY_OPENINGS = tuple(
    f"{turn}{channel}to=functions."
    for turn in ("<|start|>assistant", "")
    for channel in (" ", "<|channel|>commentary ", "<|channel|>analysis ")
)
_BARE = '{"name": "'
# After reasoning, SmolLM3 tends to leave the tags out.
HERMES = ToolFormat((_CALL,), JsonObject(), (_CALL,), _CALL_END, padding="\n", bare_openings=(_BARE,))
"""Also that of every model whose template has none of the others."""
FORMATS = {
    "harmony": ToolFormat(
        ("<|channel|>commentary", "functions."),
        Harmony(),
        _HARMONY_OPENINGS,
        is_single=True,
        turn_ends=("<|call|>",),
        skipped=("<|end|>", "<|start|>assistant<|channel|>final<|message|>"),
    ),
    "gemma4": ToolFormat(
        ("<|tool_call>",), literals.Gemma(), ("<|tool_call>",), "<tool_call|>", turn_ends=("<|tool_response>",)
    ),
    "glm": ToolFormat((_CALL, "<arg_key>"), tagged.GLM, (_CALL,), _CALL_END, turn_ends=("<|observation|>",)),
    "qwen-coder": ToolFormat((_CALL, "<function="), tagged.QWEN_CODER, (_CALL,), _CALL_END, padding="\n"),
    "mistral-small": ToolFormat((*_MISTRAL, "[CALL_ID]"), Mistral(has_id=True), _MISTRAL),
    "ministral": ToolFormat((*_MISTRAL, "[ARGS]"), Mistral(has_id=False), _MISTRAL),
    "mistral-nemo": ToolFormat(_MISTRAL, JsonObject(has_id=True), _MISTRAL, as_list=True),
    "lfm2": ToolFormat(("List of tools: ",), literals.Python(), *_LFM2, as_list=True),
    "granite-3.3": ToolFormat(("<|tool_call|>",), JsonObject(), ("<|tool_call|>",), as_list=True),
    "llama3": ToolFormat(
        ("ipython", '"parameters"'),
        JsonObject("parameters"),
        ("<|python_tag|>",),
        is_single=True,
        bare_openings=(_BARE, '{"type": "function", "name": "'),
        turn_ends=("<|eom_id|>",),
    ),
    "hermes": HERMES,
}


def detect_tool_format(source: str) -> ToolFormat | None:
    return next((known for known in FORMATS.values() if all(marker in source for marker in known.markers)), None)
