"""A/B tests: their arms, and what the users of each did."""
