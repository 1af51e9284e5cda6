"""The import name of the built-in methods. A user's own methods.py cannot shadow it."""

from pathlib import Path

__path__ = [str(Path(__file__).with_name("methods"))]
