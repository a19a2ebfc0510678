"""Op tables from other projects, for GPUs that the public tables lack."""
