"""A model of Hopper's Gluon for Triton's interpreter. Imported in that mode alone."""
