"""The steps of a narrow recurrent layer, for models."""
