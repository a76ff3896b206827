"""The replies of one chat: starting them, saving them while they run, and ending them."""

import time
from collections.abc import Mapping, Sequence

from chatui.app.session.model_slot import ModelSlot
from chatui.app.session.notes import Notes
from chatui.app.session.outbox import Outbox
from chatui.app.session.running_reply import RunningReply, present_values
from chatui.app.session.settings import ModelSettings
from chatui.app.session.sweep import Sweep, Variant
from chatui.app.store import Store
from chatui.app.store.chat import Chat
from chatui.app.store.records import ChatMessage, Ending, SampledToken, Value
from chatui.app.tools.round import TOO_MANY_ROUNDS, Answer, ToolRound, is_past_the_limit
from chatui.app.tools.toolbox import Toolbox
from chatui.engines.worker import Worker

SAVE_EVERY_S = 0.5


class Replies:
    def __init__(
        self,
        store: Store,
        worker: Worker,
        slot: ModelSlot,
        settings: ModelSettings,
        chat: Chat,
        outbox: Outbox,
        toolbox: Toolbox,
    ) -> None:
        self._store, self._worker, self._slot, self._settings = store, worker, slot, settings
        self._chat, self._outbox, self._toolbox = chat, outbox, toolbox
        self.notes = Notes()
        self.running: list[RunningReply] = []
        self.round: ToolRound | None = None
        """The calls of the reply that has just ended. Only that starts one, so a saved call never runs."""
        self.sweep: Sweep | None = None
        """Open until a reply is kept, also after all have ended."""
        self.endings: set[Ending] = set()
        """How the replies to the latest message ended."""
        self._just_sent: ChatMessage | None = None
        self._saved_at = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.round)

    @property
    def in_view(self) -> RunningReply | None:
        """The running reply at the end of the branch in view. In a sweep, that is the one in focus."""
        return next((reply for reply in self.running if reply.message.id == self._chat.current), None)

    @property
    def values(self) -> Mapping[str, Value]:
        """The settings of the reply in focus, or else those that the next reply gets."""
        return self.sweep.focused.values if self.sweep else present_values(self._chat, self._settings)

    def send(self, message: ChatMessage, variants: Sequence[Variant]) -> None:
        """Answer a new message, which goes back to the draft if the model refuses it."""
        self.answer(message.id, (), variants)
        self._just_sent = message

    def answer(self, parent: str | None, start: Sequence[SampledToken], variants: Sequence[Variant] = ()) -> None:
        """Add a reply that begins with `start`, or a sweep. In an open sweep, it takes the place in focus."""

        def start_reply(values: Mapping[str, Value]) -> RunningReply:
            assert self._slot.model
            self._chat.current = parent
            model, tools = self._slot.model, self._toolbox.tools
            self.running.append(RunningReply(self._worker, model, self._settings, self._chat, values, start, tools))
            return self.running[-1]

        self._just_sent, self.endings, self._saved_at = None, set(), time.monotonic()
        if variants:
            self.sweep = Sweep(variants, present_values(self._chat, self._settings), start_reply)
            self.focus(0)
        elif self.sweep:
            self.sweep.focused.restart(start_reply, is_retry=not start)
        else:
            start_reply(self.values)

    def focus(self, index: int) -> None:
        """The sweep's reply in focus ends the branch in view, so commands act on it and a restart opens with it."""
        if sweep := self.sweep:
            sweep.index = index % len(sweep.entries)
            self._chat.current = sweep.focused.reply.message.id
            self.save()

    def keep_focused(self) -> None:
        """Close the sweep. The reply in focus goes on, and the others stay as branches."""
        if sweep := self.sweep:
            self.stop([reply for reply in sweep.replies if reply is not sweep.focused.reply])
            self.sweep = None

    def tick(self) -> None:
        for reply in self.running:
            reply.absorb(self.notes)
        finished = [reply.message for reply in self.running if reply.generation.ending == "stop"]
        self._finish_ended()
        if not (self.sweep or self._chat.served):  # Those are the client's tools, and not the user's.
            self._run_calls(finished)
        if time.monotonic() - self._saved_at >= SAVE_EVERY_S and any(reply.started for reply in self.running):
            self.save()

    def stop(self, replies: Sequence[RunningReply] | None = None) -> None:
        """Stop these replies, or else all. Their text is kept."""
        for reply in self.running:
            if replies is None or reply in replies:
                reply.absorb(self.notes)
                reply.end("cancelled")
        self._finish_ended()
        if replies is None:
            self.stop_calls()

    def answer_call(self, answer: Answer) -> None:
        if self.round:
            self.round.answer(answer)
            self._store.keep(self._chat, self.round.message)

    def stop_calls(self) -> None:
        if self.round:
            self.round.stop()
            self._store.keep(self._chat, self.round.message)
            self.round, self.endings = None, {"cancelled"}

    def save(self) -> None:
        if self.running or self.sweep:
            self._store.keep(self._chat, *(reply.message for reply in self.running), running=bool(self.running))
            self._saved_at = time.monotonic()

    def _run_calls(self, finished: Sequence[ChatMessage]) -> None:
        for message in finished:
            if message.calls and is_past_the_limit(self._chat.path_to(message.id)):
                self.notes.fail(TOO_MANY_ROUNDS)
            elif message.calls and self._slot.model:
                self.round = ToolRound(self._toolbox, message, self._slot.model.info.context)
        if not (calls := self.round):
            return
        if calls.tick():
            self._store.keep(self._chat, calls.message)
        if calls.is_done:
            self.round = None
            self.answer(calls.message.id, ())

    def _finish_ended(self) -> None:
        if not (ended := [reply for reply in self.running if reply.ended]):
            return
        self.running = [reply for reply in self.running if not reply.ended]
        self.endings.update(reply.generation.ending for reply in ended)
        if any(reply.generation.ending == "error" for reply in ended):
            self._outbox.recall_queue()
        together = self.sweep.replies if self.sweep else ended
        if all(reply.was_refused for reply in together):
            self.sweep = None
            self._take_back([reply.message for reply in together])
        else:
            self._store.keep(self._chat, *(reply.message for reply in ended))

    def _take_back(self, refused: Sequence[ChatMessage]) -> None:
        """Left in the chat, a message too long for the context would push out all before it."""
        chat = self._chat
        for message in refused:
            self._store.take_back(chat, message)
        if siblings := chat.children(refused[0].parent):
            if chat.current == refused[0].parent:
                chat.show(siblings[-1])
                self._store.keep(chat)
        elif sent := self._just_sent:
            self._store.take_back(chat, sent)
            self._outbox.take_back(sent.content)
