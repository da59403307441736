"""From a template's functions to those of a module."""
