"""Finds, loads and checks families, and renders their templates."""
