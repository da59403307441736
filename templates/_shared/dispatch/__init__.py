"""From a call to the variant that serves it."""
