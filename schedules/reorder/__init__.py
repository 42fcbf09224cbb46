"""The schedule of a copy between layouts."""
