"""What one engine step costs and holds."""
