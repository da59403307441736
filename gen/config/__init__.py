"""From `kernels.toml` to entries to variants, and their tuning records."""
