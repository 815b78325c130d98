"""What stands between a monitor and its host. docs/confinement.md gives the threat model."""
