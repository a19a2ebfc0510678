"""A model's `config.json` as a list of layers."""
