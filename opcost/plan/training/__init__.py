"""The search for a training configuration."""
