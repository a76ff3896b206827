"""Builds a tokenizer from a GGUF file's vocabulary, which gives the ids that llama.cpp gives."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from chatui.engines.core.errors import ChatuiError, summary
from chatui.engines.core.files import damaged
from chatui.engines.formats.gguf.chat_settings import CONTROL, UNKNOWN, USER_DEFINED, token_id, token_list, token_types
from chatui.engines.formats.gguf.header import Header
from chatui.engines.formats.gguf.pretokenizers import GLM_KINDS, LLAMA3_KINDS, SPLITS, TEKKEN_KINDS

_KINDS = ("gpt2", "llama", "gemma4")
# By architecture, the pre-tokenizer that Ollama's files mean when they name none.
_IMPLIED = {"gptoss": "gpt-4o", "glm4moelite": "glm4", "mistral3": "tekken"}


def build_tokenizer(header: Header) -> tokenizers.Tokenizer:
    path, metadata = header.files[0], header.metadata
    kind, pre = _kind_and_pretokenizer(header)
    if kind not in _KINDS:
        raise ChatuiError(f"{path} has an unsupported kind of tokenizer: {kind!r:.40}. Try another model.")
    tokens, types = list(token_list(header)), token_types(header)
    ids = {token: index for index, token in enumerate(tokens)}
    try:
        backend = _byte_level(metadata, ids, pre) if kind == "gpt2" else _sentencepiece(metadata, tokens, ids, kind)
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(path, f"its vocabulary is not valid: {summary(error)}") from error
    # Phi-3 was trained without the white space that its template puts after control tokens.
    strips_space = metadata.get("general.architecture") == "phi3" and kind == "llama"
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                token,
                special=token_type != USER_DEFINED,
                normalized=False,
                rstrip=strips_space and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, token_type in zip(tokens, types, strict=True)
            if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    bos = token_id(header, "bos")
    if bos is not None and _adds_bos(metadata, kind, pre):
        special = {"id": "start", "ids": [bos], "tokens": [tokens[bos]]}
        backend.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[special])
    return backend


def is_known_tokenizer(header: Header) -> bool:
    return _kind_and_pretokenizer(header)[0] in _KINDS and not split_notice(header)


def split_notice(header: Header) -> str | None:
    """A warning if the file needs a pre-tokenizer and names none that is known."""
    kind, pre = _kind_and_pretokenizer(header)
    is_known = pre in SPLITS and pre != "default"
    if kind != "gpt2" or is_known:
        return None
    return (
        f"This file's pre-tokenizer is missing or unknown ({pre:.40}), so a generic one is used. "
        "Replies may be worse, above all with numbers; a newer file of the model may do better."
    )


def _kind_and_pretokenizer(header: Header) -> tuple[str, str]:
    metadata = header.metadata
    kind, pre = (str(metadata.get(f"tokenizer.ggml.{key}", "default")) for key in ("model", "pre"))
    architecture = str(metadata.get("general.architecture"))
    if kind == "llama" and architecture == "gemma4" and metadata.get("tokenizer.ggml.merges"):
        return "gemma4", pre  # Ollama's, whose scores count up and so cannot rank the merges.
    if kind == "gpt2" and pre == "default":
        is_llama3 = architecture == "llama" and token_list(header).indices_of("<|start_header_id|>")
        pre = "llama-bpe" if is_llama3 else _IMPLIED.get(architecture, pre)
    return kind, pre


def _adds_bos(metadata: dict[str, Any], kind: str, pre: str) -> bool:
    if kind == "gemma4":
        return True
    by_default = kind != "gpt2" or pre in (*LLAMA3_KINDS, *TEKKEN_KINDS)
    return bool(metadata.get("tokenizer.ggml.add_bos_token", by_default))


def _byte_level(metadata: dict[str, Any], ids: dict[str, int], pre: str) -> tokenizers.Tokenizer:
    whole_words = pre in (*LLAMA3_KINDS, *TEKKEN_KINDS, *GLM_KINDS)
    backend = tokenizers.Tokenizer(models.BPE(ids, _merges(metadata, ids), ignore_merges=whole_words))
    splits = [pre_tokenizers.Split(tokenizers.Regex(rule), "isolated") for rule in SPLITS.get(pre, SPLITS["default"])]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: dict[str, Any], tokens: list[str], ids: dict[str, int], kind: str) -> tokenizers.Tokenizer:
    merges = _merges(metadata, ids) if kind == "gemma4" else _merges_by_score(metadata, tokens, ids)
    unknown = "<unk>" if "<unk>" in ids else None
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    is_gemma = str(metadata.get("general.architecture")).startswith("gemma")
    adds_space = bool(metadata.get("tokenizer.ggml.add_space_prefix", kind == "llama" and not is_gemma))
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        normalizing.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.normalizer, backend.decoder = normalizers.Sequence(normalizing), decoders.Sequence(decoding)
    return backend


def _merges(metadata: dict[str, Any], ids: dict[str, int]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.find(" ", 1)) for merge in metadata.get("tokenizer.ggml.merges", ()))
    pairs = ((merge[:cut], merge[cut + 1 :]) for merge, cut in cuts)
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _merges_by_score(metadata: dict[str, Any], tokens: list[str], ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    scores = [float(score) for score in metadata.get("tokenizer.ggml.scores", [0] * len(tokens))]
    ranked = (tokens[index] for index in sorted(range(len(tokens)), key=lambda index: -scores[index]))
    return [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(min(len(token) - 1, 256), 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
