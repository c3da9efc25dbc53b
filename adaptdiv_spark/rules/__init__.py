"""The rules that a shop lays on its lists."""
