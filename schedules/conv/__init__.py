"""The schedules of convolution, in all three passes."""
