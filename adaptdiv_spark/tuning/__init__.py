"""The search over settings, its frontier and the rules that pick from it. No Spark."""
