"""Plans a call of a new length from a record of how an earlier one was planned."""
