"""Other frameworks on treesearch. Each module needs the extra of its name."""
