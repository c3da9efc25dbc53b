"""Gathers what a job has into its page. No report makes a pass over the users."""
