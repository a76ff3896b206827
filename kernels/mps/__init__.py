"""Apple GPUs: the torch references, with torch's own packed product for quantized weights."""
