"""Fitting and tuning op models."""
