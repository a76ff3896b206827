"""From a request's messages to the token ids that the model is given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

from chatui.engines.core.errors import ChatuiError, ContextOverflow
from chatui.engines.core.messages import Message, Prompt, Request
from chatui.engines.core.pictures import Vision
from chatui.engines.text.clock import Clock
from chatui.engines.text.earlier_reasoning import (
    forced_reply_start,
    kept_reasoning_once,
    reasoning_tag,
    with_reasoning_inline,
)
from chatui.engines.text.pictures import PICTURES_LEFT_OUT, PromptPictures, with_placeholders, without_pictures
from chatui.engines.text.reasoning import open_block
from chatui.engines.text.template import ChatTemplate, TemplateRefused
from chatui.engines.text.tokenizer import Tokenizer
from chatui.engines.text.truncation import first_kept, prompt_budget, split_system, without_empty

_BYTES_PER_TOKEN = 4
MAX_CHARACTERS_PER_TOKEN = 64
SYSTEM_MOVED = "This model's template takes no system prompt, so it is sent as part of the first message."
NO_REASONING_EFFORT = "This model's template takes no reasoning effort, so that setting has no effect."


def build_prompt(
    request: Request,
    template: ChatTemplate,
    tokenizer: Tokenizer,
    context: int,
    clock: Clock,
    vision: Vision | None = None,
) -> Prompt:
    """Keep the system prompt and as many of the newest turns as leave room for a reply."""
    if ids := request.prompt_ids:
        if len(ids) >= context:
            raise _too_long(f"{len(ids):,} tokens", len(ids), context)
        return Prompt(tokenizer.decode(ids), ids)
    request.require_messages()
    if not vision and any(message.pictures for message in request.messages):
        request = replace(request, messages=without_pictures(request.messages))
        prompt = build_prompt(request, template, tokenizer, context, clock)
        return replace(prompt, notices=(*prompt.notices, PICTURES_LEFT_OUT))
    system, turns = split_system(request.messages)

    def characters(start: int) -> int:
        return sum(len(message.content) for message in (*system, *turns[start:]))

    def is_far_too_long(start: int) -> bool:
        return characters(start) > context * MAX_CHARACTERS_PER_TOKEN  # Spares encoding a huge text.

    @cache
    def starting_at(start: int) -> Prompt:
        return replace(_encode((*system, *turns[start:]), request, template, tokenizer, clock, vision), left_out=start)

    def tokens_in(message: Message) -> float:
        text = message.reasoning + message.content if keeps_reasoning else message.content
        seen = [vision.layout(picture, request.picture_detail).tokens for picture in message.pictures] if vision else []
        return len(text.encode(errors="replace")) / _BYTES_PER_TOKEN + sum(seen)

    def fits(start: int) -> bool:
        return not is_far_too_long(start) and len(starting_at(start).ids) <= budget

    budget = prompt_budget(context) - len(request.resume_ids)
    keeps_reasoning = any(message.reasoning for message in turns) and _keeps_reasoning(request, template, tokenizer)
    start = first_kept(turns, context, tokens_in, fits) if request.truncate else 0
    if is_far_too_long(start):
        raise _too_long(f"{characters(start):,} characters", characters(start) // _BYTES_PER_TOKEN, context)
    prompt = starting_at(start)
    if (size := len(prompt.ids) + len(request.resume_ids)) >= context:
        raise _too_long(f"{size:,} tokens" + (" with the reply so far" if request.resume_ids else ""), size, context)
    if not prompt.ids:
        raise ChatuiError("The prompt is empty. Give the model some text to start from.")
    return prompt


def _too_long(size: str, tokens: int, context: int) -> ContextOverflow:
    return ContextOverflow(
        f"The message is too long: the prompt takes {size}, and the context holds {context:,} tokens, "
        "the reply included. Shorten it or raise the context.",
        tokens,
        context,
    )


def _keeps_reasoning(request: Request, template: ChatTemplate, tokenizer: Tokenizer) -> bool:
    """Whether earlier reasoning takes room in the prompt."""
    reasoning = "A thought to look for."
    probe = [Message("user", "question"), Message("assistant", "answer", reasoning), Message("user", "question")]
    try:
        return (
            reasoning
            in _render_with_reasoning(
                probe, template, tokenizer, replace(request, tools=(), required_tools=()), Clock()
            )[0]
        )
    except TemplateRefused:
        return False


def _encode(
    messages: Sequence[Message],
    request: Request,
    template: ChatTemplate,
    tokenizer: Tokenizer,
    clock: Clock,
    vision: Vision | None,
) -> Prompt:
    def mask(message: Message, text: str) -> str:
        masked = tokenizer.mask(text, describes_format=message.role == "system", strict=message.role == "tool")
        return tokenizer.unmask(masked) if request.raw else masked  # A raw prompt is markup that the user wrote.

    masked_messages = [
        replace(message, content=mask(message, message.content), reasoning=mask(message, message.reasoning))
        for message in without_empty(messages)
    ]
    if vision and template.built_in:
        masked_messages = [with_placeholders(message, vision) for message in masked_messages]
    uses_tools = request.tools or any(message.tool_calls or message.role == "tool" for message in messages)
    render = _render_with_tools if uses_tools else _render_with_reasoning
    text, notices = render(masked_messages, template, tokenizer, request, clock)
    shown = [picture for message in messages for picture in message.pictures]
    pictures = PromptPictures(shown, vision, request.picture_detail, tokenizer) if shown and vision else None
    if pictures:
        text = pictures.expand(text)
    ids = tokenizer.encode_markup(text)
    # A model's own template decides about the start token; ours leave it to the tokenizer.
    start = tokenizer.start_ids if template.built_in else []
    if ids[: len(start)] != start:
        ids, text = start + ids, tokenizer.decode(start) + text
    if request.reasoning_effort != "auto" and not template.takes_reasoning_effort:
        notices = (*notices, NO_REASONING_EFFORT)
    reply_start = ""
    if request.thinking and template.can_switch_thinking and _keeps_reasoning(request, template, tokenizer):
        reply_start = forced_reply_start(text, masked_messages, reasoning_tag(template, tokenizer.controls))
    return Prompt(
        tokenizer.unmask(text),
        tuple(ids),
        opened=open_block(text, template.output_format),
        reply_start=reply_start,
        notices=notices,
        time=clock.moment if clock.printed else None,
        pictures=pictures.spans(ids) if pictures else (),
    )


def _render_with_tools(
    messages: list[Message], template: ChatTemplate, tokenizer: Tokenizer, request: Request, clock: Clock
) -> tuple[str, tuple[str, ...]]:
    from chatui.engines.text.tools import history

    mask, support = partial(tokenizer.mask, strict=True), template.tool_support
    tools = tuple(history.masked_tool(tool, mask) for tool in request.tools)
    messages = [
        replace(message, tool_calls=tuple(history.masked_call(call, mask) for call in message.tool_calls))
        for message in messages
    ]

    def render(support: history.ToolSupport) -> tuple[str, tuple[str, ...]]:
        listed = replace(request, tools=tools if support.lists_tools else (), required_tools=())
        shaped = history.adapted(messages, tools, support)
        text, notices = _render_with_reasoning(shaped, template, tokenizer, listed, clock)
        return text, (*notices, history.NO_TOOL_FORMAT) if tools and not support.lists_tools else notices

    try:
        return render(support)
    except TemplateRefused:  # Such as for several calls in a turn, which another model may have made.
        return render(support._replace(writes_calls=False, writes_results=False))


def _render_with_reasoning(
    messages: list[Message], template: ChatTemplate, tokenizer: Tokenizer, request: Request, clock: Clock
) -> tuple[str, tuple[str, ...]]:
    has_reasoning = any(message.reasoning or message.reasoning_tags for message in messages)
    # Inline reasoning would be followed by the answer's markup, which a message does not keep.
    if has_reasoning and template.takes_reasoning_inline and not template.output_format.answer_starts:
        tag = reasoning_tag(template, tokenizer.controls)
        inline = [with_reasoning_inline(message, tag) for message in messages]
        text, notices = _render(inline, template, tokenizer, request, clock)
        if kept_reasoning_once(text, [old for old, new in zip(messages, inline, strict=True) if new is not old]):
            return text, notices
    return _render(messages, template, tokenizer, request, clock)


def _render(
    messages: list[Message], template: ChatTemplate, tokenizer: Tokenizer, request: Request, clock: Clock
) -> tuple[str, tuple[str, ...]]:
    def render(variant: Sequence[Message]) -> str:
        named = tokenizer.named_tokens
        return template.render(variant, named, request.thinking, clock, request.reasoning_effort, request.tools)

    def drops_system(variant: list[Message], text: str) -> bool:
        if not variant or variant[0].role != "system" or variant[0].content.strip() in text:
            return False
        return text == render([Message("system", f"not {variant[0].content}"), *variant[1:]])

    refusals = []
    for variant, notices in role_fallbacks(messages):
        try:
            text = render(variant)
            if not drops_system(variant, text):
                return text, notices
        except TemplateRefused as refusal:
            refusals.append(refusal)
    raise refusals[0]


def role_fallbacks(messages: list[Message]) -> Iterator[tuple[list[Message], tuple[str, ...]]]:
    """The messages as they are, then with alternating roles, then with no system role. Each comes with its notices."""
    yield messages, ()
    yield _alternating(messages), ()
    if messages and messages[0].role == "system":
        yield _alternating([Message("user", messages[0].content), *messages[1:]]), (SYSTEM_MOVED,)


def _alternating(messages: list[Message]) -> list[Message]:
    def merge_key(message: Message) -> object:
        return id(message) if message.tool_calls or message.role == "tool" else message.role

    runs = (list(run) for _, run in groupby(messages, key=merge_key))
    return [
        replace(
            run[-1],
            content="\n\n".join(message.content for message in run),
            pictures=tuple(picture for message in run for picture in message.pictures),
        )
        for run in runs
    ]
