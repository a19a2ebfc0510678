"""How fast a model serves: from a forward pass to a step, and from steps to latencies."""
