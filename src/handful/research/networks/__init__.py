"""Backbones, the inner loop of gradient-based methods, and optimised kernels."""
