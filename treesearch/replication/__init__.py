"""Taking trees elsewhere and back: to the repository, and into archives."""
