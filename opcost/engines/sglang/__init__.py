"""What opcost knows of SGLang."""
