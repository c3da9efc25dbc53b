"""What is known of each item: its attributes and its embedding."""
