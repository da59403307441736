"""The built-in kernel families, one folder each."""
