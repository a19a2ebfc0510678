"""The MLflow store, its figures and its model."""
