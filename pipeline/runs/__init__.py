"""Reading, scoring and fitting to measured runs."""
