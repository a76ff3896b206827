"""The boxes that open over the chat."""
