"""Measured runs, on which the pipeline scores every estimator."""
