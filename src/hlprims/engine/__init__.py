"""From a call to a kernel: arrays, the registry, plans, the cache and the tuning log."""
