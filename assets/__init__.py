"""Stylesheets, fallback chat templates and the calibration text."""
