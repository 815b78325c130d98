"""Ray rollout workers that share one tree, and write each group of episodes with its advantages.

Run it on a node of a Ray cluster, with TREESEARCH_URL and TREESEARCH_API_KEY set. Every step has a key, so a worker
that Ray retries, or a second run, finds the nodes that were made already.
"""

import json
import statistics
from pathlib import Path

import ray

import treesearch

WANTED = {"distinct": "fig\npear\n", "backwards": "pear\npear\nfig\n"}
GUESSES = ["sort words", "sort -r words", "sort -u words", "cat words"]


@ray.remote(num_cpus=0.5)
def rollout(url: str, api_key: str, prefix: str, task: str, sample: int) -> dict:
    """One episode. A model would be sampled here."""
    with treesearch.Client(url, api_key) as client:
        action = {"run": f"{GUESSES[sample]} > answer", "cwd": "/tmp", "key": f"{task}/{sample}"}
        [leaf] = client.node(prefix).expand([action])
        reward = leaf.grade("cmp answer wanted", {"wanted": WANTED[task]}, cwd="/tmp").reward
        leaf.backup(reward, key=leaf.id)
        return {"task": task, "node": leaf.id, "completion": GUESSES[sample], "reward": reward}


ray.init("auto")
with treesearch.Client() as client, Path("rollouts.jsonl").open("w") as out:
    tree = client.tree("ray-rollouts")
    prefixes = tree.root.expand([{"write": {"/tmp/words": "pear\nfig\npear\n"}, "key": task} for task in WANTED])
    groups = [
        [rollout.remote(client.url, client.api_key, prefix.id, task, sample) for sample in range(len(GUESSES))]
        for task, prefix in zip(WANTED, prefixes, strict=True)
    ]
    for group in map(ray.get, groups):
        rewards = [episode["reward"] for episode in group]
        mean, spread = statistics.mean(rewards), statistics.pstdev(rewards) or 1
        for episode in group:
            print(json.dumps(episode | {"advantage": (episode["reward"] - mean) / spread}), file=out)
    print(f"Wrote {sum(map(len, groups))} rollouts to {out.name}")
