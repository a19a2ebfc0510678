"""Searches for the best serving or training configuration."""
