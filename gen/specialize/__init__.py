"""Cuts a rendered template down to one variant, by partial evaluation of its syntax."""
