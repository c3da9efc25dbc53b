"""The measures of lists, each a plain function."""
