"""How special tokens are spelled, for the tokenizers and model files that do not declare them all."""

import re

# By built-in chat template, the tokens that it needs. A vocabulary that has them all was made for that template.
TEMPLATE_MARKERS = {
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "gemma4": ("<|turn>", "<turn|>"),
    "harmony": ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
    "glm": ("[gMASK]", "<sop>", "<|user|>", "<|assistant|>"),
    "phi3": ("<|user|>", "<|assistant|>", "<|end|>"),
    "granite": ("<|start_of_role|>", "<|end_of_role|>"),
    "mistral": ("[INST]", "[/INST]"),
}
THINK_TAG = "<think>"
# Each opening tag of a reasoning block, and its closing tag.
REASONING_TAGS = {THINK_TAG: "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}

# End-of-turn tokens, which a model's config often leaves out of `eos_token_id`.
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>", "<turn|>", "<|end_of_text|>")
# End-of-text tokens, for a checkpoint that declares no end token at all.
TEXT_ENDS = ("<|endoftext|>", "</s>", "<eos>", "<|eos|>", "[EOS]")
# The tokens that end a reply in a GGUF vocabulary. A file often declares only one of them.
GGUF_ENDS = (*TURN_ENDS, "<|eom_id|>", "<|tool_response>", "<|endoftext|>", "<eos>", "<｜end▁of▁sentence｜>")

# A user's tokenizer class cannot list its special tokens, so it is probed for these.
PROBED_SPECIAL = (
    *TEMPLATE_MARKERS["chatml"],
    *TEMPLATE_MARKERS["llama3"],
    *TEMPLATE_MARKERS["gemma"],
    *("<|endoftext|>", "<s>", "</s>"),
)
PROBED_REASONING = (THINK_TAG, REASONING_TAGS[THINK_TAG])

# Added tokens that are control tokens, although tokenizers often fail to mark them as special.
CONTROL_PATTERN = re.compile(r"<[|｜].+[|｜]>|<\|\w+>|<\w+\|>|</?(think|tool_\w+)>|<(start|end)_of_\w+>|\[/?[A-Z_]+\]")
# Of those, the ones that neither end a turn nor name a role, so that a message may hold or describe them.
TOOL_PATTERN = re.compile(r"</?tool_\w+>|.*(tool.?(call|sep|list)|fim.).*|\[(ARGS|CALL_ID)\]", re.IGNORECASE)
REASONING_PATTERN = re.compile(r"</?think>|\[/?THINK\]")
