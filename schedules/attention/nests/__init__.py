"""A loop nest for each module of knobs in the folder above."""
