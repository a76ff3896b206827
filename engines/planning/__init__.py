"""Whether a model will fit in this machine's memory, and how fast it will run, before it is loaded or downloaded."""
