"""Pages and charts, for the terminal and for HTML files alike."""
