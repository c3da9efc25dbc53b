"""Where the work runs: in this process, or on Spark. It moves data, and does no mathematics."""
