# BRIDGE: import from core.messages (Message, Request, Control, Prompt, ReasoningTags) or core.events; then delete this
from chatui.engines.core.events import Reply as Reply
from chatui.engines.core.events import Started as Started
from chatui.engines.core.events import Text as Text
from chatui.engines.core.events import Token as Token
from chatui.engines.core.messages import Control as Control
from chatui.engines.core.messages import Message as Message
from chatui.engines.core.messages import Prompt as Prompt
from chatui.engines.core.messages import ReasoningTags as ReasoningTags
from chatui.engines.core.messages import Request as Request
from chatui.engines.core.messages import Role as Role
