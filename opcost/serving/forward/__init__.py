"""What one forward pass costs."""
