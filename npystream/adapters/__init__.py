"""Ways in from other libraries. Import the one that you need by its name."""
