"""Files to start from: a config, and a family."""
