"""The closed form for steady load."""
