"""Writing a draft in the user's own editor."""

import asyncio
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from textual.app import App

from chatui.app.session.attachments import MESSAGE_LIMIT
from chatui.engines.core.errors import ChatuiError
from chatui.engines.core.files import read_text


async def edit_externally(app: App[None], text: str) -> str:
    """The event loop keeps running meanwhile, so that a reply goes on being saved."""
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with tempfile.TemporaryDirectory(prefix="chatui-") as folder:
        path = Path(folder, "message.md")
        path.write_text(text, encoding="utf-8")
        with app.batch_update(), nullcontext() if app.is_headless else app.suspend():
            fault = await asyncio.to_thread(_run, editor, path)
        if fault:
            raise ChatuiError(f"The editor {editor!r} {fault}. The draft is unchanged; check $EDITOR.")
        return read_text(path, 4 * MESSAGE_LIMIT).removesuffix("\n")


def _run(editor: str, path: Path) -> str:
    try:
        status = subprocess.run([*shlex.split(editor), str(path)], stderr=sys.__stderr__).returncode
    except (OSError, ValueError) as error:
        return f"cannot be started: {getattr(error, 'strerror', error)}"
    return f"ended with status {status}" if status else ""
