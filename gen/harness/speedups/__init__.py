"""Makes Triton's interpreter faster for `verify` and the tests, and changes no result."""
