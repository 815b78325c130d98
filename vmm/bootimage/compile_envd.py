"""A script for the guest's Python: imports envd, then prints every module that took, compiled, as a msgpack map.

Its arguments are the folders that hold msgpack and envd. The map's keys are paths in the guest.
"""

import marshal
import sys
from importlib import import_module
from importlib.util import MAGIC_NUMBER


def main() -> None:
    sys.path += sys.argv[1:]
    import_module("envd.guest.main")
    library = f"usr/lib/python{sys.version_info.major}.{sys.version_info.minor}"
    files = {f"{library}/lib-dynload/.keep": b""}  # Python finds its home by this folder.
    for module in list(sys.modules.values()):
        spec, source = getattr(module, "__spec__", None), getattr(module, "__file__", None)
        if not spec or not source:
            continue
        path = spec.name.replace(".", "/") + ("/__init__" if hasattr(module, "__path__") else "")
        with open(source, "rb") as file:
            content = file.read()
        if source.endswith(".so"):
            files[f"{library}/{path}.so"] = content
        else:
            code = compile(content, f"{path}.py", "exec", optimize=2)
            files[f"{library}/{path}.pyc"] = MAGIC_NUMBER + bytes(12) + marshal.dumps(code)
    sys.stdout.buffer.write(import_module("msgpack").packb(files))


if __name__ == "__main__":
    main()
