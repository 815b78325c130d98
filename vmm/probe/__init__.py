"""Finding out which monitor works on this host."""
