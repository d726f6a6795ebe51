"""LLVM IR construction and just-in-time compilation."""
