"""What stands between a monitor and its host. docs/monitors.md gives the threat model."""
