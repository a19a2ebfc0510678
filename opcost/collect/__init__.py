"""Timing kernels on the local device. Only here is torch imported."""
