from types import SimpleNamespace

import pytest

AWKWARD = "printf '\\033[31m<b>&amp;\\377\\n' # \"quoted\" ]]> \\N \x1b\x07 é\u2028"


@pytest.fixture(scope="module")
def search(client):
    """root -> a -> (a1: 1, a2: 0, a3: no reward), and root -> b: 0.25, which is pruned. a's own reward is stale."""
    tree = client.tree(metadata={"instruction": "Make it pass."})
    tokens = {"message": "Try a.", "completion_token_ids": [5, 7], "logprobs": [-0.5, -1], "prompt_token_ids": "?"}
    a, b = tree.root.expand([{"run": "echo a", "metadata": tokens}, AWKWARD])
    a1, a2, a3 = a.expand(["echo one", "echo two >&2; exit 3", ["echo", "three"]])
    for node, reward in ((a, 0.9), (a1, 1), (a2, 0), (b, 0.25)):
        node.update(reward=reward)
    a1.backup(1)
    b.backup(0.5)
    a3.link_to(b)
    b.prune()
    return SimpleNamespace(tree=tree.refresh(), root=tree.root, a=a, b=b, a1=a1, a2=a2, a3=a3)
