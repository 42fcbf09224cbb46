"""The schedule of taking items by their indices."""
