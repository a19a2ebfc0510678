"""The questions that can be asked. Each field is declared once."""
