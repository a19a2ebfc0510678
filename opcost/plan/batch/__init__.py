"""The cheapest way through a number of documents."""
