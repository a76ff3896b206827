"""Text laid out as rows of spans, and the widget that puts such rows on screen at little cost."""
