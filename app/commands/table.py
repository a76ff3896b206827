"""All commands, in the order in which the palette and the help list them."""

from chatui.app.commands import chats, general, inspecting, messages, models, moving, writing

COMMANDS = [
    command for module in (chats, models, messages, inspecting, writing, moving, general) for command in module.group
]
