"""The server behind `treesearch mcp`. Its tools are public, and none of its Python is."""
