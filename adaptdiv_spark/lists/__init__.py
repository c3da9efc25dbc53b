"""From a dataset to every user's list: training, planning, prices and re-ranking."""
