"""Training stages, their config, and MLflow tracking."""
