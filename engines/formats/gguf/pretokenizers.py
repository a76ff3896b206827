"""The regexes that split text before byte-level BPE, by their name in `tokenizer.ggml.pre`."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACE}"


def _by_case(digits: int, contraction: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{contraction}|{_LEAD}{_UPPER}+{_LOWER}*{contraction}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"


LLAMA3_KINDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2")
TEKKEN_KINDS = ("tekken", "pixtral")
GLM_KINDS = ("glm4", "glm5")
_RULES = {
    (*LLAMA3_KINDS, *GLM_KINDS, "dbrx", "smaug-bpe"): (_by_words(3),),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "kormo"): (_by_words(1),),
    ("qwen35",): (_by_words(1, r"\p{L}\p{M}"),),
    TEKKEN_KINDS: (_by_case(1),),
    ("gpt-4o", "llama4"): (_by_case(3, f"{_CONTRACTION}?"),),
    ("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"): (_GPT2,),
    ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"): (r"\p{N}", _GPT2),
    ("deepseek-coder",): (
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    ),
    ("default",): (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
}
SPLITS = {name: rules for names, rules in _RULES.items() for name in names}
