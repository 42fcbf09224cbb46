"""Taking items by their indices, for models."""
