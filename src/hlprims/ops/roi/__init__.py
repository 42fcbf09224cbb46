"""ROI pooling."""
