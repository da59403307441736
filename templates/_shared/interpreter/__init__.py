"""Runs plans in Triton's interpreter. Imported in that mode alone."""
