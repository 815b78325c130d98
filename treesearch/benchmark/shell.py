"""Where the contenders that are not treesearch run their commands."""

import subprocess
from contextlib import suppress

from treesearch.benchmark.timing import ContenderUnavailable

_UNSHARE = "unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"


class Shell:
    """A bash that is root and process 1 in namespaces of its own, which need no privilege.

    It ends when its input closes, so also with this process. The kernel then ends all that it started or mounted.
    """

    def __init__(self) -> None:
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                [*_UNSHARE, "bash", "--norc"], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            raise ContenderUnavailable(f"it needs `unshare`, from util-linux: {error}") from error

    def run(self, line: str) -> tuple[int, str]:
        """Its exit code, and all that it printed."""
        self.send(f"{{ {line}\n}} < /dev/null; printf '\\0%03d' $?")
        assert self._process.stdout
        printed = b""
        while printed[-4:-3] != b"\0":
            if not (more := self._process.stdout.read1()):  # type: ignore[attr-defined]
                said = printed.decode(errors="replace").strip()
                raise ContenderUnavailable(f"it needs a shell in a user namespace, which ended with: {said}")
            printed += more
        return int(printed[-3:]), printed[:-4].decode(errors="replace")

    def require(self, line: str) -> str:
        exit_code, output = self.run(line)
        if exit_code:
            raise ContenderUnavailable(f"`{line[:300]}` failed: {output.strip()[-500:]}")
        return output

    def send(self, line: str) -> None:
        """Without waiting, and with the shell's own input, which a line needs to replace the shell."""
        assert self._process.stdin
        with suppress(BrokenPipeError):  # The next read tells why.
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
