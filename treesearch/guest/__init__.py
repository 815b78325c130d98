"""All that the host does inside a guest, through envd."""
