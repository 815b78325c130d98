"""A Python session. This text is run by the guest's own Python, which may be as old as 3.6."""

import ast
import linecache
import os
import signal
import sys
import traceback
import types
from contextlib import suppress


def reseed(seed: int) -> None:
    os.environ["TREESEARCH_SEED"] = str(seed)
    __import__("random").seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def execute(source: str, name: str, main: types.ModuleType) -> None:
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    tree = ast.parse(source, name)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    exec(compile(tree, name, "exec"), vars(main))
    if isinstance(last, ast.Expr):
        sys.displayhook(eval(compile(ast.Expression(last.value), name, "eval"), vars(main)))


def report_error(error: BaseException) -> int:
    """Print what Python would print on exit, and return the status that it would have."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 255
        print(error.code, file=sys.stderr)
        return 1
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith("<input"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
    return 1


def save(state_file: str) -> None:
    with suppress(OSError), open(os.open(state_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(ascii((os.getcwd() if os.stat(".").st_nlink else "/", dict(os.environ))))


def restore(state_file: str) -> None:
    """Take the folder and variables of the session that this one replaces."""
    try:
        with open(state_file) as file:
            folder, variables = ast.literal_eval(file.read())
    except (OSError, SyntaxError, TypeError, ValueError):
        return
    os.environ.clear()
    os.environ.update(variables)
    try:
        os.chdir(folder)
        print("[it kept its folder and exported variables]", file=sys.stderr)
    except OSError:
        print(
            f"[it kept its exported variables, but cannot enter {folder}, so it is in {os.getcwd()}]", file=sys.stderr
        )


def serve(state_file: str) -> None:
    requests, script, reports, pid = os.fdopen(os.dup(0)), os.dup(5), os.dup(7), os.getpid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(6, 2)
    for descriptor in (5, 6, 7):
        os.close(descriptor)
    restore(state_file)
    main = sys.modules["__main__"] = types.ModuleType("__main__")  # Where pickle looks for the input's classes.
    for number, request in enumerate(requests, 1):
        token, *seed = request.split()
        status = 0
        try:
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                if seed:
                    reseed(int(seed[0]))
                execute(os.pread(script, os.fstat(script).st_size, 0).decode("utf-8-sig"), f"<input {number}>", main)
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except BaseException as error:
            status = report_error(error)
        if os.getpid() != pid:  # The input forked.
            os._exit(status)
        save(state_file)
        os.write(reports, f"{token} {status}\n".encode())


if __name__ == "__main__":
    driver = sys.modules[__name__]  # Kept alive, since it gives up its name.
    serve(sys.argv.pop())
