"""Tasks in Harbor's layout."""

from treesearch.tasks.task import Task, TaskCheck

__all__ = ["Task", "TaskCheck"]
