"""One open chat, in view or not. Every change to its messages is a method here, which also saves it."""

from collections.abc import Callable, Sequence

from chatui.app.session import branching
from chatui.app.session.attachments import Outgoing
from chatui.app.session.model_slot import ModelSlot
from chatui.app.session.outbox import Outbox, Queued
from chatui.app.session.replies import Replies
from chatui.app.session.settings import ModelSettings
from chatui.app.session.sweep import Variant
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment, Candidate, ChatMessage, SampledToken
from chatui.app.tools.toolbox import Toolbox
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.model import Ability
from chatui.engines.worker import Worker

SUMMARY_REQUEST = (
    "Summarize our conversation so far, so that we can go on from your summary alone. "
    "Keep every fact, name, number, decision and open question that may still matter."
)


class Conversation:
    def __init__(
        self, store: Store, worker: Worker, slot: ModelSlot, settings: ModelSettings, toolbox: Toolbox, chat: Chat
    ) -> None:
        self._store, self._slot, self._toolbox = store, slot, toolbox
        self.chat = chat
        self.outbox = Outbox(store, chat)
        self.replies = Replies(store, worker, slot, settings, chat, self.outbox, toolbox)
        self.offered_model = chat.model
        """The one that wrote it, until the user goes on or chooses any."""
        self.has_own_system = False
        """Otherwise an empty chat takes the system prompt of the model that is loaded."""
        self._before_deletions: list[str | None] = []  # The leaf that was in view before each deletion.
        self._pending_reply: Callable[[], None] | None = None

    @property
    def is_active(self) -> bool:
        """Whether a reply runs, or will start without the user."""
        return bool(self.replies.is_busy or self._pending_reply or (self.outbox.queue and not self.replies.sweep))

    def tick(self) -> None:
        self.replies.tick()
        if not (self._slot.model and self._toolbox.is_ready) or self._slot.awaits_reload:
            return
        if start_reply := self._pending_reply:
            self._pending_reply = None
            start_reply()
        elif self.outbox.queue and not (self.replies.is_busy or self.replies.sweep):
            self._send(self.outbox.queue.pop(0))

    def submit(self, outgoing: Outgoing, variants: tuple[Variant, ...] = ()) -> None:
        """Send the draft now, or as soon as the reply before it has ended. It follows a sweep's reply in focus."""
        self.save_if_temporary()
        self.replies.keep_focused()
        if not (self.replies.is_busy or self._slot.load):
            self.replies.notes.clear()
            self._store.notices.clear()
        for notice in outgoing.notices:
            self.replies.notes.tell(notice)
        self.outbox.draft, self.offered_model = "", None
        self.outbox.queue.append(Queued(outgoing, variants))
        self.outbox.keep()
        self._slot.wake()
        self.tick()

    def edit(self, message: ChatMessage, text: str, attachments: tuple[Attachment, ...] = ()) -> None:
        """Add the edited text as a branch beside `message`. An edited prompt is answered, if there is a model."""
        if not text.strip():
            raise ChatuiError("A message cannot be empty. To remove it, close this and delete it.")
        self.save_if_temporary()
        self.end_replies()
        edited = branching.edit(self.chat, message, text, attachments)
        self._store.keep(self.chat, edited)
        if edited.role == "user" and self._slot.name:
            self._reply_to(edited.id)

    def summarize(self, wishes: str = "") -> None:
        """It is a turn like any other, so it can be read, edited, tried again and deleted."""
        self.save_if_temporary()
        self.replies.keep_focused()
        text = f"{SUMMARY_REQUEST} {wishes}".rstrip()
        request = ChatMessage(parent=self.chat.current, role="user", content=text, asks_for_summary=True)
        self._store.keep(self.chat, self.chat.add(request))
        self._reply_to(request.id)

    def retry(self, message: ChatMessage, variants: tuple[Variant, ...] = ()) -> None:
        """Generate another reply to a prompt, or another in place of a reply. With `variants`, one for each."""
        self._reply_to(message.id if message.role == "user" else message.parent, variants=variants)

    def continue_reply(self, message: ChatMessage) -> None:
        def tokens_so_far() -> Sequence[SampledToken]:
            model, tokens = self._slot.model, self.tokens(message)
            assert model
            if tokens and message.generation and message.generation.model == model.name:
                return tokens
            tokenizer = model.tokenizer
            return [SampledToken(id, tokenizer.piece(id), None, ()) for id in tokenizer.encode(message.content)]

        self._check_can_continue()
        self._reply_to(message.parent, tokens_so_far)

    def branch_at_token(self, message: ChatMessage, position: int, candidate: Candidate) -> None:
        """Generate a reply that equals `message` up to `position`, and has `candidate` there."""
        self._check_can_continue()
        tokens = self.tokens(message)
        swapped = SampledToken(candidate.id, candidate.text, candidate.logprob, tokens[position].candidates)
        start = [*tokens[:position], swapped]
        self._reply_to(message.parent, lambda: start)

    def tokens(self, message: ChatMessage) -> list[SampledToken]:
        return self._store.tokens(self.chat, message)

    def delete(self, message: ChatMessage) -> None:
        """Switch to a new branch without `message`. A prompt is deleted together with its reply."""
        self.end_replies()
        self._before_deletions.append(self.chat.current)
        self._store.keep(self.chat, *branching.delete(self.chat, message))

    @property
    def can_undo_delete(self) -> bool:
        return bool(self._before_deletions or self.chat.children(self.chat.current))

    def undo_delete(self) -> bool:
        """Returns whether there was a deletion to undo. After a restart, only one at the chat's end is known."""
        chat = self.chat
        if not self.can_undo_delete:
            return False
        self.end_replies()
        if self._before_deletions:
            chat.current = self._before_deletions.pop()
        else:
            chat.show(chat.children(chat.current)[-1])
        self._store.keep(chat)
        return True

    def switch_branch(self, message: ChatMessage) -> None:
        """Bring a branch through `message` into view. The chat opens with that branch from now on."""
        if self._focus_if_swept(message):
            return
        if self.replies.in_view or self.replies.sweep or self.replies.round:
            self.end_replies()
        self.chat.show(message)
        self._store.keep(self.chat)

    def look_at(self, message: ChatMessage) -> None:
        """Show a search result. Replies go on, also in a branch that is then out of view."""
        if not self._focus_if_swept(message) and message not in self.chat.branch():
            self.drop_waiting()
            self.replies.stop_calls()
            self.replies.sweep = None
            self.chat.show(message)

    def end_replies(self) -> None:
        """Stop the replies and close the sweep."""
        self.replies.stop()
        self.replies.sweep = None

    def drop_waiting(self) -> None:
        if self.outbox.queue or self._pending_reply:
            self.replies.endings = {"cancelled"}
        self.outbox.recall_queue()
        self._pending_reply = None

    def stop(self) -> None:
        """Messages that were waiting go back into the draft. A sweep stays open, to choose from."""
        self.drop_waiting()
        self.replies.stop()

    def save(self) -> None:
        self.outbox.keep()
        self.replies.save()

    def save_if_temporary(self) -> None:
        """Save a temporary chat. What the user writes is never left in one."""
        if self.chat.is_temporary:
            self.chat.is_temporary = False
            self._store.keep(self.chat, *self.chat.messages.values())

    def close(self) -> None:
        self.stop()
        self.outbox.leave()

    def _focus_if_swept(self, message: ChatMessage) -> bool:
        swept = self.replies.sweep.messages if self.replies.sweep else []
        if message in swept:
            self.replies.focus(swept.index(message))
        return message in swept

    def _check_can_continue(self) -> None:
        if self._slot.model and Ability.CONTINUE not in self._slot.model.abilities:
            raise ChatuiError("This model cannot continue from the middle of a reply. Retry it, or ask it to go on.")

    def _reply_to(
        self,
        parent: str | None,
        first_tokens: Callable[[], Sequence[SampledToken]] = tuple,
        variants: tuple[Variant, ...] = (),
    ) -> None:
        """Add a reply under `parent` once the model is ready. `first_tokens` is called then: it may need the model."""
        sweep = self.replies.sweep
        if sweep and sweep.parent == parent and not variants:
            self.replies.stop([sweep.focused.reply])
        else:
            self.end_replies()
        if parent is not None and parent not in self.chat.messages:  # The model has just refused it.
            return
        self.replies.notes.clear()
        self.offered_model = None
        self._pending_reply = lambda: self.replies.answer(parent, first_tokens(), variants)
        self._slot.wake()
        self.tick()

    def _send(self, queued: Queued) -> None:
        text, attachments = queued.outgoing.text, queued.outgoing.attachments
        message = ChatMessage(parent=self.chat.current, role="user", content=text, attachments=attachments)
        self._store.keep(self.chat, self.chat.add(message))
        self.outbox.keep()
        self.replies.send(message, queued.variants)
