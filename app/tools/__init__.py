"""Tools from MCP servers: reading their list, connecting, and running a reply's calls."""
