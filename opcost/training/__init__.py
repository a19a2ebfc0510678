"""What one optimizer step costs and holds."""
