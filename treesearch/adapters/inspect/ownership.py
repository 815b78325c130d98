"""Removing what samples made. Their sandboxes and trees carry labels, so the server knows all that this needs."""

import sys
from contextlib import suppress

from treesearch import AsyncClient, NotFound

FRAMEWORK = {"framework": "inspect"}
"""The label that all of them have."""
SETUP, SAMPLE, TITLE = "inspect_setup", "inspect_sample", "inspect_title"
"""The other labels: one id for a config within an eval, one for a sample's attempt, and a text for people."""


async def report(client: AsyncClient, labels: dict[str, str]) -> None:
    """Tell the user of the sandboxes that are left running."""
    for box in await client.sandboxes():
        if labels.items() <= box.metadata.items():
            advice = f"`inspect sandbox cleanup treesearch {box.id}` removes it"
            print(f"The sandbox of {box.metadata[TITLE]} runs on; {advice}", file=sys.stderr)


async def remove(client: AsyncClient, labels: dict[str, str]) -> int:
    """Returns the number of sandboxes. A tree with a node to keep loses its labels instead, and so is the user's."""
    trees = {tree.id for tree in await client.trees(metadata=labels)}
    boxes = [box for box in await client.sandboxes() if box.tree in trees or labels.items() <= box.metadata.items()]
    for box in boxes:
        with suppress(NotFound):
            await box.close()
    with_snapshots = {snapshot.tree for snapshot in await client.snapshots()}
    for id in trees:
        with suppress(NotFound):
            tree = await client.get_tree(id)
            if id in with_snapshots or any([node.pinned async for node in tree.nodes()]):
                await tree.update(metadata=dict.fromkeys([*FRAMEWORK, SETUP, SAMPLE]))
            else:
                await tree.delete()
    return len(boxes)
