"""What is known about a value: its type, its shape and the numbers that it can be."""
