"""The two implementations of `Machine`, and what they share."""
