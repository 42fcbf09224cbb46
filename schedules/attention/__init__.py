"""The schedules of attention."""
