"""The schedule of resampling."""
