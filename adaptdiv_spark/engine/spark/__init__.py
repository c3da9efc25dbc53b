"""The Spark layer: it moves files and blocks, and knows no mathematics."""
