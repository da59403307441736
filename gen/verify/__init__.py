"""Checks the variants of a generated package, as they are on disk."""
