"""The jobs behind ``packedarray bench``, the benchmark suite and the demo, and how they are timed."""
