"""NumPy-like arrays of sub-word integers and bools."""
