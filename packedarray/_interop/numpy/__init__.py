"""NumPy's override protocols, on `View` records: which operation each NumPy call becomes."""
