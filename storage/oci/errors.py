"""Why an image could not be had. Each message names the cause and the fix."""

from storage.errors import StorageError


class ImageError(StorageError):
    """The reference, the archive or the image is not one that can be used."""


class Missing(ImageError):
    pass


class Denied(ImageError):
    pass


class WrongPlatform(ImageError):
    pass


class Corrupt(ImageError):
    """Bytes do not match their digest."""


class RegistryUnavailable(ImageError):
    """The registry does not answer, or not properly. A later try may work."""
