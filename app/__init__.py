"""The command line, the screens, the config and the saved chats."""
