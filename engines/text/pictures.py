"""Pictures in a prompt: each one's placeholder becomes its markup, whose tokens are then found among the ids."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256

from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.messages import Message
from chatui.engines.core.pictures import Picture, PictureSpan, Vision
from chatui.engines.text.tokenizer import Tokenizer

CANNOT_SEE = (
    "This model cannot see pictures in chatui. SmolVLM, Qwen3.5, Qwen3-VL, Gemma 3 and Gemma 4 can, on the native "
    "engine; a GGUF file needs its mmproj file beside it. Choose one of those, or remove the picture."
)
PICTURES_LEFT_OUT = "This model cannot see, so the earlier pictures in this chat are left out."


def without_pictures(messages: Sequence[Message]) -> tuple[Message, ...]:
    """For a model that cannot see. The message that is to be answered may have none."""
    if any(message.pictures for message in [one for one in messages if one.role == "user"][-1:]):
        raise ChatuiError(CANNOT_SEE)
    return tuple(replace(message, pictures=()) for message in messages)


def with_placeholders(message: Message, vision: Vision) -> Message:
    """For a built-in template, which takes only text."""
    placeholder = vision.format.placeholder.join(vision.format.frame)
    return replace(message, content=placeholder * len(message.pictures) + message.content, pictures=())


class PromptPictures:
    def __init__(self, pictures: Sequence[Picture], vision: Vision, detail: str, tokenizer: Tokenizer) -> None:
        self._pictures, self._vision, self._detail = pictures, vision, detail
        self._layouts = [vision.layout(picture, detail) for picture in pictures]
        self._token = tokenizer.controls.get(vision.format.token)

    def expand(self, text: str) -> str:
        first, *rest = text.split(self._vision.format.placeholder)
        if len(rest) != len(self._layouts) or self._token is None:
            raise ChatuiError("This chat template or tokenizer has no place for pictures. Use the model's own.")
        return first + "".join(layout.markup + after for layout, after in zip(self._layouts, rest, strict=True))

    def spans(self, ids: Sequence[int]) -> tuple[PictureSpan, ...]:
        positions, spans = tuple(at for at, token in enumerate(ids) if token == self._token), []
        form = self._vision.format
        for picture, layout in zip(self._pictures, self._layouts, strict=True):
            own, positions = positions[: layout.tokens], positions[layout.tokens :]
            digest = sha256(f"{picture.digest} {layout}".encode()).hexdigest()
            embeddings = cache(partial(self._vision.encode, picture, self._detail))
            spans.append(PictureSpan(digest, own, embeddings, layout.grid, form.mrope_section, form.bidirectional))
        return tuple(spans)
