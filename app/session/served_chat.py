"""A request to the server, as a chat that is not saved until the user asks."""

import base64
from functools import cache

from msgspec import UNSET

from chatui.app.config import SAMPLING_OPTIONS
from chatui.app.safe_text import one_line
from chatui.app.server.exchange import Choice, Exchange
from chatui.app.session.running_reply import sampled_token
from chatui.app.store.chat import TITLE_LENGTH, Chat
from chatui.app.store.records import Attachment, Call, ChatMessage, Ending, Generation
from chatui.engines.core.messages import Message
from chatui.engines.core.model import Model


class ServedChat:
    """Each of its prompts is a branch, and so is each reply to one."""

    def __init__(self, exchange: Exchange, model: Model | None) -> None:
        """`model` is the one that answered, if it is still loaded. Only that knows the alternatives' text."""
        self._exchange = exchange
        self._piece = cache(model.tokenizer.piece) if model else "token {}".format
        self.chat = Chat(is_temporary=True, served=exchange.choices[0].request)
        self._replies: dict[Choice, ChatMessage] = {}
        prompt_ends: dict[int, str | None] = {}
        for choice in exchange.choices:
            if id(request := choice.request) not in prompt_ends:
                self.chat.current = None
                text = model.tokenizer.decode(request.prompt_ids) if model else str(list(request.prompt_ids))
                for message in request.messages or [Message("user", text)]:
                    self._add(message)
                prompt_ends[id(request)] = self.chat.current
            settings = {key: getattr(choice.control.sampling, key) for key in SAMPLING_OPTIONS}
            generation = Generation(model=model.name if model else exchange.model_name, settings=settings)
            reply = ChatMessage(parent=prompt_ends[id(request)], role="assistant", generation=generation)
            self._replies[choice] = self.chat.add(reply)
        self.chat.current = self._replies[exchange.choices[0]].id
        self.chat.title = one_line(f"Request: {last_words(exchange)}", TITLE_LENGTH)
        self.is_whole = False
        self.update()

    @property
    def replies(self) -> list[ChatMessage]:
        return list(self._replies.values())

    def update(self) -> None:
        """Catch up with a request that still runs."""
        self.is_whole = self._exchange.is_over
        for choice, message in self._replies.items():
            generation, tokens = message.generation, self.chat.tokens.setdefault(message.id, [])
            assert generation
            tokens += (sampled_token(token, self._piece) for token in choice.tokens[len(tokens) :])
            message.content, message.reasoning = choice.text, choice.reasoning
            message.tool_calls = [Call.of(call) for call in choice.calls] or UNSET
            generation.tokens, generation.reasoning_tokens = len(tokens), choice.reasoning_tokens
            generation.tokens_per_s, generation.ending = choice.tokens_per_s, self._ending(choice)
            if started := choice.started:
                generation.prompt_tokens, generation.settings["seed"] = len(started.prompt_token_ids), started.seed

    def _ending(self, choice: Choice) -> Ending:
        if choice.reply:
            return "stop" if choice.ending == "tool_calls" else choice.ending
        if not self.is_whole:
            return "interrupted"
        return "error" if self._exchange.error else "cancelled"

    def _add(self, given: Message) -> None:
        chat = self.chat
        if given.role == "system":
            chat.system = given.content
            return
        latest = chat.messages.get(chat.current or "")
        unanswered = [call for call in latest.calls if call.outcome == "not run"] if latest else []
        if given.role == "tool" and unanswered:
            call = next((call for call in unanswered if call.id == given.tool_call_id), unanswered[0])
            call.outcome, call.result = "done", given.content
            return
        pictures = tuple(
            Attachment(f"picture {number}", "", picture=base64.b64encode(picture.data).decode())
            for number, picture in enumerate(given.pictures, 1)
        )
        message = ChatMessage(parent=chat.current, role="assistant" if given.role == "assistant" else "user")
        message.content, message.reasoning, message.attachments = given.content, given.reasoning, pictures
        message.tool_calls = [Call.of(call) for call in given.tool_calls] or UNSET
        chat.add(message)


def last_words(exchange: Exchange) -> str:
    """What the request is about, as far as a line can tell."""
    if not exchange.choices:
        return str(exchange.error or "")
    messages = exchange.choices[0].request.messages
    return next((message.content[:400] for message in reversed(messages) if message.content.strip()), "token ids")
