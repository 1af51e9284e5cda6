"""The contract between a method and the harness, and the helpers that methods are written with."""
