"""When a guest that is captured again and again is better off on a fresh image."""

from dataclasses import dataclass

MAX_PRIVATE_BYTES = 32 << 20
"""Every capture reads all of a guest's private pages, so past this a restore is the better start."""
_LARGEST_BUDGET = 1 << 30


@dataclass
class Rereads:
    """A move costs an emulated guest all its translated code, and one that dirties as much at every step gains nothing.

    So each move must be preceded by twice as much reading as the last, until that costs about what the move does.
    """

    budget: int = 128 << 20
    spent: int = 0

    def are_worth_a_move(self, private_bytes: int) -> bool:
        """Call it once for each capture."""
        if private_bytes > MAX_PRIVATE_BYTES:
            self.spent += private_bytes
        if self.spent < self.budget:
            return False
        self.budget, self.spent = min(2 * self.budget, _LARGEST_BUDGET), 0
        return True
