"""The privacy statement, and its text, HTML and charts."""
