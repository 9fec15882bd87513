"""How a call becomes a program on a device: operands, types, the cache of plans, and the fallback to NumPy."""
