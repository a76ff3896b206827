"""Files in a message: finding them, reading them, and taking excerpts of those that are too long."""
