"""The file formats: overlaybd's layers and its compression."""
