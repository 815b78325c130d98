"""Turning the files of a store into ZFiles, in place, once nobody waits for them."""
