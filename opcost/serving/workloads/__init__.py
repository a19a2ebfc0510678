"""The requests that a deployment gets, and when."""
