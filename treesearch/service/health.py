"""What is wrong with the server as a whole. Anyone may ask, so it names nothing of anyone's."""

import shutil

from treesearch.context import Context
from treesearch.replication.replicator import Replicator


def problems(context: Context, replicator: Replicator | None) -> dict[str, str | None]:
    """Each kind, with its message if the server has it. This asks neither the database nor the network."""
    settings = context.settings
    is_full = shutil.disk_usage(settings.data_dir).free >> 20 < settings.min_disk_mib
    is_failing = context.background.is_failing or context.worker.vms.is_failing
    kinds = {
        "background": (is_failing, "work such as expiring sandboxes is failing; see the log"),
        "disk": (is_full, "it has less free than min_disk_mib; prune or make room"),
        "repository": (replicator and replicator.is_cut_off, "it does not answer, is missing, or refuses this server"),
        "uploads": (replicator and replicator.is_failing, "a tree cannot be uploaded; see the log"),
    }
    return {kind: message if found else None for kind, (found, message) in kinds.items()}
