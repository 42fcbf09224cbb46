"""The schedule of quantisation."""
