"""Reading chats that chatui and other programs have exported. Each program has a module that knows its shape."""
