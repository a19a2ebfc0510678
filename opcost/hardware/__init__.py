"""GPUs, and the platforms that drive them."""
