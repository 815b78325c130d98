"""The file formats: overlaybd's layers, its compression and its images, and archives."""
