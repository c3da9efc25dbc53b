"""From scores to lists: the candidate cut, the objectives and the one greedy loop."""
