"""Writes a package: variants, tables, entry points and the runtime."""
