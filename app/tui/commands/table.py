"""All commands, in the order in which the palette and the help list them."""

from chatui.app.tui.commands.chats import ChatCommands
from chatui.app.tui.commands.code import CodeCommands
from chatui.app.tui.commands.composer import ComposerCommands
from chatui.app.tui.commands.general import AppCommands
from chatui.app.tui.commands.inspector import InspectorCommands
from chatui.app.tui.commands.messages import MessageCommands
from chatui.app.tui.commands.models import ModelCommands
from chatui.app.tui.commands.navigation import NavigationCommands
from chatui.app.tui.commands.server import ServerCommands
from chatui.app.tui.commands.sweep import SweepCommands
from chatui.app.tui.commands.tools import ToolCommands

_GROUPS = (
    ChatCommands,
    ModelCommands,
    MessageCommands,
    CodeCommands,
    SweepCommands,
    ToolCommands,
    ServerCommands,
    InspectorCommands,
    ComposerCommands,
    NavigationCommands,
    AppCommands,
)
COMMANDS = [command for group in _GROUPS for command in group.commands()]
