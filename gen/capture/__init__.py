"""From the calls that a script makes to entries of the config."""
