"""Tool calls as text: how each family writes them, and parsing them while they stream."""
