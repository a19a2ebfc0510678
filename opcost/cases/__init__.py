"""Many cases at once: tables in, the same rows with their answers out."""
