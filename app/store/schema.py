"""The store's tables."""

VERSION = 2
"""Version 2 has the same tables. Its records may hold pictures and tool calls, which an older chatui would drop."""

_TABLES = (
    """CREATE TABLE chats (
        id TEXT PRIMARY KEY,
        title TEXT NOT NULL,
        system TEXT NOT NULL,
        created REAL NOT NULL,
        updated REAL NOT NULL,
        current TEXT
    )""",
    "CREATE INDEX chats_by_age ON chats (updated)",
    # `record` is a ChatMessage as JSON.
    """CREATE TABLE messages (
        number INTEGER PRIMARY KEY,
        chat TEXT NOT NULL REFERENCES chats (id) ON DELETE CASCADE,
        id TEXT NOT NULL,
        searchable INTEGER NOT NULL,
        record TEXT NOT NULL,
        UNIQUE (chat, id)
    )""",
    "CREATE INDEX messages_to_index ON messages (number) WHERE NOT searchable",
    # A running reply adds a batch of SampledToken, as JSON, each time it is saved.
    """CREATE TABLE tokens (
        message INTEGER NOT NULL REFERENCES messages (number) ON DELETE CASCADE,
        position INTEGER NOT NULL,
        batch TEXT NOT NULL,
        PRIMARY KEY (message, position)
    )""",
    # Its rowid is the message's number. The prefix indexes keep the first letters of a query quick.
    "CREATE VIRTUAL TABLE search USING fts5 (text, prefix = '1 2 3')",
    """CREATE TRIGGER forget_message AFTER DELETE ON messages BEGIN
        DELETE FROM search WHERE rowid = old.number;
    END""",
    # Preferences and drafts, as JSON.
    "CREATE TABLE memory (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
)
_SET_VERSION = f"PRAGMA user_version = {VERSION}"
UPGRADES = {0: (*_TABLES, _SET_VERSION), 1: (_SET_VERSION,)}
"""By the version that a file has; 0 is a new one."""
