"""What benchmark tools and engines write: one module per tool, and `detect` to tell them apart."""
