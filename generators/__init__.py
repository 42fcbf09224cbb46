"""Algorithm + schedule + target -> a compiled pipeline."""
