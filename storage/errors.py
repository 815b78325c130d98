"""What can go wrong with stored bytes."""


class StorageError(Exception):
    """The store or the disk server could not do what was asked."""


class BadFormat(StorageError):
    """Bytes are not what their format or their checksum says they should be."""


class NewerFormat(StorageError):
    """A later release wrote this."""

    def __init__(self, what: str, found: int) -> None:
        super().__init__(what, found)

    def __str__(self) -> str:
        return "{} has format {}, newer than this release; upgrade treesearch".format(*self.args)


class BrokenBlob(StorageError):
    """A stored blob is missing or damaged."""

    def __init__(self, digest: str, problem: str) -> None:
        super().__init__(digest, problem)
        self.digest, self.problem = digest, problem

    def __str__(self) -> str:
        return f"layer sha256:{self.digest} {self.problem}"


class Unavailable(StorageError):
    """A repository or a registry does not answer. The same request may work later."""


class Misconfigured(Unavailable):
    """A repository answers, but will go on refusing until a setting is put right."""


class Unconditional(Misconfigured):
    """A repository cannot write an object only if its key is free."""
