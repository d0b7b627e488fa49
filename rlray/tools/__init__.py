"""Tools for any Env or agent: Python functions, MCP servers and a Python interpreter."""
