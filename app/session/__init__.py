"""What the app is doing, as plain data and one worker thread. Nothing here draws."""
