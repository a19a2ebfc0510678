"""What opcost knows of TensorRT-LLM."""
