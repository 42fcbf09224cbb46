"""The schedule of a narrow recurrent layer."""
