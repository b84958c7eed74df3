"""What a type is and where it can go."""
