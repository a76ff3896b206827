"""Talking to the Hugging Face Hub. huggingface_hub is slow to import, so only the calls that need it do."""
