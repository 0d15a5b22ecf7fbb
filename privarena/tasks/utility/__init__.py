"""What synthetic records are good for."""
