"""Benchmark tables of single ops, from their files to clean rows."""
