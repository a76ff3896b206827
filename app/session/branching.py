"""Changes to a conversation. Each makes a branch, so nothing that was said is lost."""

from msgspec.structs import replace

from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment, ChatMessage, new_message_id


def edit(chat: Chat, message: ChatMessage, text: str, attachments: tuple[Attachment, ...]) -> ChatMessage:
    generation = message.generation
    return chat.add(
        ChatMessage(
            parent=message.parent,
            role=message.role,
            content=text,
            reasoning=message.reasoning,
            attachments=attachments,
            edited=True,
            tool_calls=message.tool_calls,
            asks_for_summary=message.asks_for_summary,
            generation=generation and replace(generation, ending="stop", changes=[], tokens=0, tokens_per_s=0.0),
        )
    )


def delete(chat: Chat, message: ChatMessage) -> list[ChatMessage]:
    """Make a branch without `message`, nor the reply to it, and return the messages that this added."""
    branch = chat.branch()
    later = branch[branch.index(message) + 1 :]
    answered = message
    while (answered.role == "user" or answered.calls) and later and later[0].role == "assistant":
        answered, *later = later
    chat.current = message.parent
    return [
        chat.add(replace(kept, id=new_message_id(), parent=chat.current, copy_of=kept.copy_of or kept.id))
        for kept in later
    ]
