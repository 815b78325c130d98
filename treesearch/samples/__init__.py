"""Trees as rows for on-policy training. They are worked out in the caller's process, so an advantage can be its own."""
