"""The runtime that every generated package carries."""
