"""From bytes and cells to clean Arrow tables. Nothing here imports Spark."""
