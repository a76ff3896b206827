"""Packed weight layouts and the operations on them."""
