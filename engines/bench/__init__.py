"""Measuring speed and quality, alone and beside other engines."""
