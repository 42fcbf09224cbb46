"""From floats to bytes."""
