"""The built-in methods, one file a paper, written against the public API only."""
