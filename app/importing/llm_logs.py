"""The output of `llm logs -n 0 --json`: a row for each call of a model, in any order."""

from typing import Any

import msgspec
from msgspec import Struct

from chatui.app.importing.builder import ChatBuilder, Moment, Part, Reasoning, Result, Text, call, left_behind, text_of
from chatui.app.store.chat import Chat
from chatui.app.store.records import Attachment


class _Call(Struct):
    name: str
    arguments: Any = None
    tool_call_id: str | None = None


class _Result(Struct):
    name: str
    output: Any = None
    tool_call_id: str | None = None
    exception: str | None = None


class _File(Struct):
    path: str | None = None
    url: str | None = None
    source: str | None = None
    content: str | None = None


class _Row(Struct):
    id: str
    conversation_id: str
    model: str | None = None
    conversation_name: str | None = None
    datetime_utc: Moment = None
    system: str | None = None
    prompt: str | None = None
    response: str | None = None
    reasoning: str | None = None
    prompt_fragments: list[_File] = []
    attachments: list[_File] = []
    tool_calls: list[_Call] = []
    tool_results: list[_Result] = []


def read(entries: list[dict[str, Any]]) -> Chat:
    """The rows of one conversation. Their ids are ULIDs, which sort by time."""
    rows = sorted(msgspec.convert(entries, list[_Row]), key=lambda row: row.id)
    builder = ChatBuilder(("llm", rows[0].conversation_id), rows[0].conversation_name, rows[0].datetime_utc)
    last: str | None = None
    for row in rows:
        builder.add_system(row.system)
        results = [
            Result(text_of(one.output), one.tool_call_id, "failed" if one.exception else "done", one.name)
            for one in row.tool_results
        ]
        results = [result for result in results if not builder.add_result(last, result)]
        files = [Attachment(one.source or "fragment", one.content or "") for one in row.prompt_fragments]
        files += [left_behind(one.path or one.url or "file") for one in row.attachments]
        if row.prompt or files:
            last = builder.add_prompt(row.id, last, row.prompt or "", row.datetime_utc, files)
        calls = [call(one.tool_call_id, one.name, one.arguments) for one in row.tool_calls]
        parts: list[Part] = [Reasoning(row.reasoning or ""), Text(row.response or ""), *calls, *results]
        last = builder.add_reply(row.id, last, parts, row.datetime_utc, row.model)
    return builder.finish(last)
