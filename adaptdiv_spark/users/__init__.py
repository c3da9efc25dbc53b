"""What is known of each user: their rows, history and profile."""
