"""What arrays can do, by NumPy's topics. Operations work on `View` records, and never ask where one lives."""
