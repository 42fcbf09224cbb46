"""Each primitive in plain NumPy and float64. They share no index arithmetic with the kernels."""
