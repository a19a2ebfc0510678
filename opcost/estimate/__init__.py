"""Layers to ops to time and memory."""
