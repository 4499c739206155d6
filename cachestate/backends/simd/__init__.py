"""The SIMD backend: a float32 forward pass, compiled with LLVM, that runs one word in each vector lane."""
