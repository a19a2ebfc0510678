"""The search for a serving deployment."""
