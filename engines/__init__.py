"""Finding and reading models, building prompts, sampling and generating."""
