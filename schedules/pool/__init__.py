"""The schedule of pooling."""
