"""The mlx engine: mlx-lm's models, with chatui's prompts, sampler and grammars."""
