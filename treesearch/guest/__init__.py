"""What the host does inside a guest. `client` has a typed method for each of envd's operations, and the rest is
built on it: `execute` carries out an action, `file_compare` serves diffs, and the others serve grading.
"""
