"""Code that the host sends into guests. It runs on a template's own Python, and never on the host."""
