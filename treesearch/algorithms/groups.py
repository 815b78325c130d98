"""Grouped rollouts from a shared prefix, as GRPO and its kin train on."""

from treesearch.algorithms.search import Outcome, Search, require_positive


def rollouts(search: Search, group: int = 8, *, length: int = 16) -> Outcome:
    """Play `group` episodes from the search's start, and back up the last estimate of each: the outcome's `leaves`.

    Episode `i` begins with action `i`. One that is cut at `length` steps, or at the depth budget, is `truncated`.
    """
    require_positive(group=group, length=length)

    def play(episode: int) -> None:
        node = search.start
        for turn in range(length):
            if (child := search.step(node, 0 if turn else episode)) is None:
                break
            node = child
        if node != search.start:
            if not node.terminal:
                cut = node.depth - search.start.depth == length or not search.is_open(node)
                node.update(terminal="truncated" if cut else "terminated")
            search.visit(node)

    def play_all() -> str:
        for episode in range(group):
            search.jobs.start(play, episode)
        return "finished"

    return search.run(play_all)
