"""The conversation on screen. Only the messages in view are ever laid out."""
