"""The "triton" backend, which convolves blocks of steps and updates each layer's neurons in one fused scan."""
