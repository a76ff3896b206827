"""The llama.cpp engine: any GGUF file and any GPU that it has, with chatui's prompts, sampler and grammars."""
