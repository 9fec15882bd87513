"""The builders that turn the emulation and expressions into LLVM IR and SPIR-V."""
