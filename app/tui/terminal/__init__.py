"""What the app asks of the machine around it: the clipboard, an editor, the mouse, and care after a crash."""
