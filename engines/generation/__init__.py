"""The loop that turns an engine's logits into a reply."""
