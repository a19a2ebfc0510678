"""What one engine step costs."""
