"""Debian's kernel and Python, unpacked but never installed: the raw material of the boot files."""

from pathlib import Path

from vmm.bootimage import debian, tools
from vmm.bootimage.cache import Progress, cached

_FOR_ENVD = ("python3-minimal", "libpython3-stdlib", "python3-msgpack")


def unpacked_packages(cache: Path, progress: Progress) -> Path:
    architecture = tools.architecture()
    packages = ",".join((architecture.kernel_package, *_FOR_ENVD))
    kept = (
        "./boot",
        "./usr/lib/modules",
        "./usr/bin/python3*",
        "./usr/lib/python3*",
        f"./{architecture.library_folder}",
    )

    def build(root: Path) -> None:
        archive = root.with_suffix(".tar")
        debian.bootstrap(archive, ["--variant=extract", f"--include={packages}"], "Guest kernel", progress)
        root.mkdir()
        tools.run([tools.find("tar", "tar"), "-xf", archive, "-C", root, "--no-same-owner", "--wildcards", *kept])

    return cached(cache, "packages", (debian.SUITE, packages, kept), build, progress)
