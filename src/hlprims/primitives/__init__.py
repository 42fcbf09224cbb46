"""The public functions. Each turns its arguments into a problem."""
