"""The demo: MCTS repairs a Python function by generic mutations, with no model and no knowledge of the answer."""
