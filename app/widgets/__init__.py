"""Small widgets that several screens share, and the bars around the chat."""
