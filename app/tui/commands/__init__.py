"""Everything the user can do. One table serves the keys, the palette, slash commands, clicks and the help."""
