"""The model, the layers that the harness owns, and how a method is bound to a model."""
