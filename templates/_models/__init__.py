"""The layers of other libraries' models, on this package's operations."""
