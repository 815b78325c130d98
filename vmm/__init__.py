"""Virtual machines: one contract, two monitors, and the memory images that they map."""
