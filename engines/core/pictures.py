"""A picture in a message, and its tokens in a prompt."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.files import read_bytes
from chatui.engines.core.validation import expect

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

    from chatui.kernels.ops import Bidirectional

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
MAX_BYTES = 50_000_000
MAX_PIXELS = 64_000_000
LONGEST_SIDE = 2048
_MAX_PNG_BYTES = 1_500_000
_JPEG_START = b"\xff\xd8"


@dataclass(frozen=True)
class Picture:
    """Make one with `read`. `data` is then an upright PNG or JPEG file, without its metadata."""

    data: bytes = field(repr=False)

    def __post_init__(self) -> None:
        expect("A picture's data", self.data, bytes, "bytes")

    @classmethod
    def read(cls, source: str | os.PathLike[str] | bytes) -> Picture:
        """From a PNG, JPEG or WebP file, or its bytes. A large one is scaled down."""
        if isinstance(source, bytes):
            data, name = source, "The picture"
        else:
            expect("A picture", source, str | os.PathLike, "a path or bytes")
            data, name = read_bytes(Path(source), MAX_BYTES), str(source)
        image = _decoded(data, name)
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        if not data.startswith(_JPEG_START) and len(lossless := _encoded(image, "PNG")) <= _MAX_PNG_BYTES:
            return cls(lossless)
        return cls(_encoded(image, "JPEG"))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def media_type(self) -> str:
        return "image/jpeg" if self.data.startswith(_JPEG_START) else "image/png"

    def image(self) -> Image:
        return _decoded(self.data, "A picture in this chat")


def _decoded(data: bytes, name: str) -> Image:
    """Upright, and on white where it is transparent."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = ChatuiError(f"{name} has more than {MAX_PIXELS // 10**6} million pixels. Scale it down.")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP"))
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 8.
            image = image.point(lambda value: value / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise ChatuiError(f"{name} is not a PNG, JPEG or WebP picture. Save it as one.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ChatuiError(f"{name} is damaged ({summary(error)}). Save it again.") from error
    image.info.clear()
    return image


def _encoded(image: Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind, quality=92, compress_level=3)
    return file.getvalue()


class Layout(NamedTuple):
    """How a picture stands in a prompt."""

    markup: str
    tokens: int
    """The placeholders in `markup`."""
    grid: tuple[int, int] | None = None
    """Rows and columns of those, if the model uses M-RoPE."""


@dataclass(frozen=True, eq=False)
class PictureSpan:
    """One picture's placeholders in a prompt."""

    digest: str
    """Of the picture and its detail."""
    positions: tuple[int, ...]
    embeddings: Callable[[], NDArray[np.float32]]
    """`[placeholder, level, width]`. Level 0 replaces the token's embedding, and level n is added after n layers."""
    grid: tuple[int, int] | None = None
    mrope_section: tuple[int, ...] = ()
    bidirectional: Bidirectional = "none"
    """The layers in which its tokens all see each other. If there are any, it must be a chunk of its own."""

    @property
    def cache_ids(self) -> range:
        """Negative ids for the KV cache to go by, since the placeholders of all pictures are alike."""
        first = -int(self.digest[:15], 16) - 1
        return range(first, first - len(self.positions), -1)


def bidirectional_at(pictures: Sequence[PictureSpan], position: int) -> PictureSpan | None:
    for picture in pictures:
        if picture.bidirectional != "none" and picture.positions[0] <= position <= picture.positions[-1]:
            return picture
    return None


class PictureFormat(NamedTuple):
    """How a model takes pictures."""

    placeholder: str
    """What its chat template writes for one. The layout's markup replaces that."""
    token: str
    """The one in that markup whose embeddings are replaced."""
    frame: tuple[str, str] = ("", "")
    """What the template writes around the placeholder."""
    mrope_section: tuple[int, ...] = ()
    bidirectional: Bidirectional = "none"


class Vision(Protocol):
    """A model's vision tower."""

    @property
    def format(self) -> PictureFormat: ...

    def layout(self, picture: Picture, detail: str) -> Layout: ...

    def encode(self, picture: Picture, detail: str) -> NDArray[np.float32]:
        """As `PictureSpan.embeddings`."""

    def close(self) -> None: ...
