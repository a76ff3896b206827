"""How models mark up a reply: its reasoning, the start and end of its answer, and the end of its turn."""

from collections.abc import Mapping

from msgspec import Struct, field

from chatui.engines.text.special_tokens import REASONING_TAGS


class OutputFormat(Struct, frozen=True, kw_only=True):
    """What a model writes beyond the common `REASONING_TAGS` and `TURN_ENDS`."""

    marker: str = ""
    """Text that only the chat templates of this format have."""
    reasoning: Mapping[str, str] = field(default_factory=dict)
    """Each opening tag, and its closing tag. A closing tag never ends the turn."""
    answer_starts: tuple[str, ...] = ()
    """Markup before the answer. The first is the one that follows reasoning."""
    answer_ends: tuple[str, ...] = ()
    turn_ends: tuple[str, ...] = ()
    thinking_variable: str = "enable_thinking"
    """The template's switch for reasoning."""

    @property
    def reasoning_tags(self) -> dict[str, str]:
        return {**REASONING_TAGS, **self.reasoning}

    @property
    def markup(self) -> tuple[str, ...]:
        """All that the parser must see, although it may be made of special tokens."""
        tags = self.reasoning_tags
        return *tags, *tags.values(), *self.answer_starts, *self.answer_ends


COMMON = OutputFormat()
FORMATS = {
    "harmony": OutputFormat(  # gpt-oss
        marker="<|channel|>final",
        reasoning={"<|channel|>analysis<|message|>": "<|end|>"},
        answer_starts=tuple(
            f"{turn}<|channel|>{channel}<|message|>"
            for turn in ("<|start|>assistant", "")
            for channel in ("final", "commentary")
        ),
        answer_ends=("<|end|>",),
        turn_ends=("<|return|>", "<|call|>"),
    ),
    "solar": OutputFormat(
        marker="<|begin|>assistant",
        reasoning={"<|think|>": "<|end|>"},
        answer_starts=("<|begin|>assistant<|content|>", "<|content|>"),
        answer_ends=("<|end|>",),
        turn_ends=("<|flush|>", "<|calls|>"),
    ),
    "muse": OutputFormat(
        marker="to=self<|message|>",
        reasoning={"to=self<|message|>": "<|eom|>"},
        answer_starts=("<|start|>assistant to=user<|message|>", "to=user<|message|>"),
        turn_ends=("<|eot|>",),
    ),
    "command": OutputFormat(
        marker="<|START_THINKING|>",
        reasoning={"<|START_THINKING|>": "<|END_THINKING|>"},
        answer_starts=("<|START_RESPONSE|>", "<|START_TEXT|>"),
        answer_ends=("<|END_RESPONSE|>", "<|END_TEXT|>"),
        turn_ends=("<|END_OF_TURN_TOKEN|>",),
    ),
    "apriel": OutputFormat(
        marker="[BEGIN FINAL RESPONSE]",
        reasoning={"Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]"},
        answer_starts=("[BEGIN FINAL RESPONSE]",),
        answer_ends=("[END FINAL RESPONSE]",),
    ),
    "granite-3.3": OutputFormat(
        marker="<response></response>",
        answer_starts=("<response>",),
        answer_ends=("</response>",),
        thinking_variable="thinking",
    ),
    "apertus": OutputFormat(
        marker="<|inner_prefix|>", reasoning={"<|inner_prefix|>": "<|inner_suffix|>"}, turn_ends=("<|assistant_end|>",)
    ),
    "seed": OutputFormat(marker="<seed:think>", reasoning={"<seed:think>": "</seed:think>"}, turn_ends=("<seed:eos>",)),
    "glm": OutputFormat(marker="[gMASK]<sop>", turn_ends=("<|user|>", "<|observation|>")),
    "ling": OutputFormat(marker="<|role_end|>", turn_ends=("<|role_end|>",)),
    "laguna": OutputFormat(marker="</assistant>", turn_ends=("</assistant>",)),
    "reka": OutputFormat(marker="<sep>assistant:", turn_ends=("<sep>",)),
    "minimax": OutputFormat(marker="]~b]", reasoning={"<mm:think>": "</mm:think>"}, turn_ends=("[e~[",)),
    "k2": OutputFormat(marker="<ifm|think>", reasoning={"<ifm|think>": "</ifm|think>"}, turn_ends=("<|ifm|im_end|>",)),
    "hunyuan": OutputFormat(marker="<think:opensource>", reasoning={"<think:opensource>": "</think:opensource>"}),
    "kimi-k3": OutputFormat(
        marker="<|end_of_msg|>",
        reasoning={"<|open|>think<|sep|>": "<|close|>think<|sep|>"},
        answer_starts=("<|open|>response<|sep|>",),
        answer_ends=("<|close|>response<|sep|>",),
        turn_ends=("<|end_of_msg|>",),
    ),
    "inkling": OutputFormat(
        marker="<|content_thinking|>",
        reasoning=dict.fromkeys(("<|content_thinking|>", "<|message_model|><|content_thinking|>"), "<|end_message|>"),
        answer_starts=("<|message_model|><|content_text|>", "<|content_text|>"),
        answer_ends=("<|end_message|>",),
        turn_ends=("<|content_model_end_sampling|>",),
    ),
}


def detect_format(template_text: str) -> OutputFormat:
    return next((known for known in FORMATS.values() if known.marker in template_text), COMMON)
