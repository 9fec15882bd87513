"""Operations. They take and give `View` records, NumPy arrays and scalars, and know nothing of PackedArray."""
