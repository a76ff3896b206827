"""All commands, in the order in which the palette and the help list them."""

from chatui.app.tui.commands import chats, composer, general, inspector, messages, models, navigation

COMMANDS = [
    command
    for module in (chats, models, messages, inspector, composer, navigation, general)
    for command in module.group
]
