import pytest


@pytest.fixture
def grow(client):
    """Makes a tree of `{name: reward}`, where `ab` is a child of `a`. A step samples one token: its last letter."""

    def grow(rewards, prompt=0, metadata=None, actions=None):
        tree = client.tree(metadata=metadata)
        nodes = {"": tree.root}
        for name in sorted({path[:end] for path in rewards for end in range(1, len(path) + 1)}):
            # Between two steps the model is shown token 1.
            tokens = {"kept": 2 * len(name) - 2, "prompt_ids": [1 if name[1:] else prompt]}
            tokens |= {"completion_ids": [ord(name[-1])], "logprobs": [-0.25]}
            distinct = {"run": f": {name}"}
            action = {"noop": True} if actions is None else actions.get(name, distinct)
            [nodes[name]] = nodes[name[:-1]].expand([action | {"metadata": {"tokens": tokens}}])
            if rewards.get(name) is not None:
                nodes[name].update(reward=rewards[name])
        return tree, nodes

    return grow
