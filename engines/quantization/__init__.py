"""Quantizing weights, caching the result, and exporting it as a checkpoint."""
