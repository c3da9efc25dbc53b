"""The jobs that a user can ask for, each told as a few calls of the steps."""
