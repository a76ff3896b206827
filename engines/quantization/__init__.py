"""Writing quantized checkpoints."""
