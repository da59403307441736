"""The comparison with other libraries that `make bench` runs."""
