"""A tree as training data or as a graph. Each format is a generator of text, to be run in a thread."""
