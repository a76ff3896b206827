"""The parts that the screens are built from: rows of styled text, the widgets that show them, dialogs and keys."""
