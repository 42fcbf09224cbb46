"""The schedule that softmax, the norms and `reduce` share."""
