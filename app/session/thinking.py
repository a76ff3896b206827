"""Whether the next reply will begin with reasoning. The template decides, and a system prompt can beat the switch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Message, Request
from chatui.engines.core.model import Ability, Model

KEYS = ("thinking", "system", "raw", "template")


def will_think(model: Model, values: Mapping[str, Any]) -> bool | None:
    """None if nothing tells: the template knows no reasoning, or a server has it."""
    from chatui.engines.text.special_tokens import REASONING_TAGS

    if Ability.LOCAL not in model.abilities or values["raw"]:
        return None
    system = (Message("system", values["system"]),) if values["system"] else ()
    request = Request(
        messages=(*system, Message("user", "Hi")), thinking=values["thinking"], template=values["template"]
    )
    try:
        prompt, on, off = (model.prompt(replace(request, thinking=value)) for value in (request.thinking, True, False))
    except ChatuiError:  # The reply will tell of it.
        return None
    if prompt.opened or prompt.reply_start:
        return True
    if prompt.text.rstrip().endswith(tuple(REASONING_TAGS.values())):
        return False
    if on.text != off.text:
        return prompt.text != off.text
    has_switch = Ability.THINKING_SWITCH in model.abilities and not values["template"]
    return True if has_switch or Ability.REASONING_EFFORT in model.abilities else None
