"""Triton kernels for the layers that wait for memory, not for arithmetic.

Their tensors are contiguous, with the BN groups first and the channels last. A row is one pixel of one image.
No kernel uses atomics, so results are repeatable.
"""
