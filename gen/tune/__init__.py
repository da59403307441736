"""Searches knobs on the GPU at hand."""
