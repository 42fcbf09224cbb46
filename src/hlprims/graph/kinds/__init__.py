"""The kinds of node. Each is a record of its options, and states its result once."""
