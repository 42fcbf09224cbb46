"""The numbers that shape each loop nest, their limits, and the rules that choose them."""
