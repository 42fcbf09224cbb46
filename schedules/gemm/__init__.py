"""The schedules of the matrix product."""
