"""An algorithm of your own: hill climbing, which goes on after a crash as the built-in ones do."""

import treesearch
from treesearch.algorithms import Search


def climb(search, tries):
    def upwards():
        here = search.start
        while children := [child for index in range(tries) if (child := search.step(here, index))]:
            best = max(children, key=lambda child: child.estimate)
            if here.estimate is not None and best.estimate <= here.estimate:
                return "finished"
            here = best
        return "exhausted"

    return search.run(upwards)


def policy(node, index):
    return f"echo {index} >> /digits; tr -d '\\n' < /digits"


with treesearch.Client() as client:
    tree = client.tree("hill-climbing")
    outcome = climb(Search(tree, policy, lambda node: -abs(int(node.observation.stdout, 2) - 2)), tries=2)
    print(outcome.reason, outcome.best.observation.stdout)
