"""The items that a list is picked from: their sources, the cut, the search and the ranker."""
