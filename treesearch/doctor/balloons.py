"""Whether the data directory holds guests that are open to CVE-2026-122192."""

import os
from collections.abc import Iterator

from treesearch import TreesearchError
from treesearch.doctor.findings import Finding
from treesearch.lineage import DatabaseError
from treesearch.lineage.balloons import with_unsafe_balloons
from treesearch.settings import Settings
from vmm.monitors.installed import REBUILD

_CHECK = "stored balloons"
_MAX_NAMES = 20


def check_stored(settings: Settings, named: bool) -> Iterator[Finding]:
    """Without `named`, as for a report that is to be published, it only counts them."""
    if not os.path.exists(database := settings.data_dir / "lineage.db"):
        return
    try:
        templates, trees = with_unsafe_balloons(database)
    except (TreesearchError, DatabaseError, OSError) as error:
        yield Finding(_CHECK, "warning", f"they could not be looked for: {error}")
        return
    if not (templates or trees):
        yield Finding(_CHECK, "ok", "no template or tree has an unsafe balloon")
        return
    which = " and ".join(_counted(*each, named) for each in (("template", templates), ("tree", trees)) if each[1])
    detail = f"The guests of {which} have a balloon, through which they could take over Firecracker (CVE-2026-122192)."
    if settings.refuse_unsafe_balloon:
        yield Finding(_CHECK, "warning", f"{detail} They are refused.", f"{REBUILD}.")
    else:
        refusing = "Until then run no untrusted code in them, or set TREESEARCH_REFUSE_UNSAFE_BALLOON=true"
        yield Finding(_CHECK, "warning", detail, f"{REBUILD}. {refusing}.")


def _counted(noun: str, names: list[str], named: bool) -> str:
    count = f"{len(names)} {noun}{'s' if len(names) > 1 else ''}"
    more = [f"{len(names) - _MAX_NAMES} more"] if len(names) > _MAX_NAMES else []
    return f"{count} ({', '.join(names[:_MAX_NAMES] + more)})" if named else count
