"""The emulation and the compiled kernels behind packedarray. Nothing here is public."""
