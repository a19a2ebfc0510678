"""The `opcost` command."""
