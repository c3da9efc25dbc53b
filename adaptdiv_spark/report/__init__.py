"""All that people read: verdicts and tables, for the console and as one HTML page."""
