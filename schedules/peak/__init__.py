"""The schedule that measures a core's peak."""
