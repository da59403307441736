"""Samples, workers and timing: what `verify`, `tune` and `bench` share."""
