"""The terminal and the system around the app: input, the mouse, the clipboard, $EDITOR and crash handling."""
