"""Where trees outlive a machine: a shared folder or an S3 bucket, behind one contract."""

from pathlib import Path

from storage.errors import Misconfigured
from storage.repository.contract import ObjectInfo, Repository
from storage.repository.folder import Folder
from storage.repository.s3 import S3

__all__ = ["S3", "Folder", "ObjectInfo", "Repository", "locate"]


def locate(
    address: str, endpoint: str | None = None, region: str | None = None, path_style: bool = False
) -> Repository:
    """The repository at a folder's path or at `s3://BUCKET/PREFIX`. Nothing is contacted yet."""
    scheme, separator, rest = address.strip().partition("://")
    if not separator or scheme.lower() == "file":
        return Folder(Path(rest or scheme).expanduser().absolute())
    bucket, _, prefix = rest.partition("/")
    if scheme.lower() != "s3" or not bucket:
        raise Misconfigured(f"a repository is a folder or s3://BUCKET/PREFIX, not {address!r}")
    return S3(bucket, prefix.strip("/"), endpoint, region, path_style)
