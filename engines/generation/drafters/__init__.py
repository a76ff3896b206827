"""Drafters, which guess the next tokens for speculative decoding."""
