"""Choosing a model. The rest of the app knows only `ModelPicker`, which answers with a model's name."""

from chatui.app.picker.dialog import ModelPicker

__all__ = ["ModelPicker"]
