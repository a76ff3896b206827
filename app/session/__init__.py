"""The app's state and every change to it, as plain data. Nothing here imports Textual."""
