"""The schedule of ROI pooling."""
