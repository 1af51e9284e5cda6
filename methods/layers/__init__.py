"""The built-in layers that are plugins, written against the public API only."""
