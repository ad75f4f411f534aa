"""Triton kernels for the layers that wait for memory, not for arithmetic.

Their tensors are contiguous, with the channels last. A row is one pixel of one image, and each BN group is a run of
rows. No kernel uses atomics, so results are repeatable.
"""
