"""Benchmark files to clean rows to features."""
