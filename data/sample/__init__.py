"""The embedded sample of benchmark rows."""
