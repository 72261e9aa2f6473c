"""Devices and their kernels. They are PyTorch or Triton, and so can be tested on a CPU."""
