"""What opcost knows of vLLM."""
