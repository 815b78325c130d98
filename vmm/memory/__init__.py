"""A guest's memory: the image that it maps, what it has changed, and what it can give back."""
