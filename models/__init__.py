"""Op latency models, their ranges and the exported format."""
