"""Prints the text of a PDF or docx file. It is a program of its own, since a bad file can hang or crash its parser.

Usage: document_reader.py FILE. With the status 2, it prints the cause and what to try instead.
"""

import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MAX_CHARACTERS = 2_000_000
MAX_UNPACKED_BYTES = 200_000_000
MAX_MEMORY_BYTES = 2_000_000_000
REFUSED = 2
_OLE_START = b"\xd0\xcf\x11\xe0"
_LOCKED = "is locked with a password. Save a copy without one"


class Refusal(Exception):
    pass


def pdf_pages(path: str) -> Iterator[str]:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(path)
    except pypdfium2.PdfiumError as error:
        raise Refusal(
            _LOCKED if "password" in str(error).lower() else "is damaged, or is no PDF. Save it again"
        ) from None
    has_text = False
    for number, page in enumerate(document, 1):
        text = page.get_textpage().get_text_bounded().replace("\r\n", "\n").replace("\x02", "-\n").strip()
        has_text = has_text or bool(text)
        yield f"[Page {number}]\n{text or '(This page has no text. It may be a scan.)'}"
    if not has_text:
        raise Refusal("holds no text, so it is probably a scan. Run OCR on it, or attach its pages as pictures")


def docx_blocks(path: str) -> Iterator[str]:
    import docx

    with open(path, "rb") as file:  # noqa: PTH123
        if file.read(len(_OLE_START)) == _OLE_START:
            raise Refusal("is locked with a password, or is an old .doc file. Save a copy as plain docx")
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise Refusal(f"unpacks to more than {MAX_UNPACKED_BYTES // 10**6} MB. Attach a part of it")
    yield from _blocks(docx.Document(path))


def _blocks(container: Any) -> Iterator[str]:
    for block in container.iter_inner_content():
        if hasattr(block, "rows"):
            rows = [[_cell(cell) for cell in row.cells] for row in block.rows]
            rows[1:1] = [["---"] * len(row) for row in rows[:1]]
            yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
        elif block.text.strip():
            yield _marker(getattr(block.style, "name", None) or "") + block.text


def _cell(cell: Any) -> str:
    return " ".join(" ".join(_blocks(cell)).split()).replace("|", "\\|")


def _marker(style: str) -> str:
    if style.startswith("Heading ") and style[-1].isdecimal():
        return "#" * int(style[-1]) + " "
    return "- " if style.startswith("List") else ""


def read(path: str) -> str:
    parts, length = [], 0
    for part in pdf_pages(path) if path.lower().endswith(".pdf") else docx_blocks(path):
        parts.append(part)
        if (length := length + len(part)) > MAX_CHARACTERS:
            raise Refusal(f"has more than {MAX_CHARACTERS:,} characters. Attach a part of it")
    if not parts:
        raise Refusal("holds no text. Attach its pictures by themselves")
    return "\n\n".join(parts).replace("\0", "")


def main(path: str) -> int:
    with suppress(ImportError, ValueError, OSError):  # Not every system has this limit.
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    try:
        text, status = read(path), 0
    except Refusal as refusal:
        text, status = str(refusal), REFUSED
    sys.stdout.buffer.write(text.encode(errors="replace"))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
