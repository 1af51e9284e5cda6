"""Applying saved models."""

from harness.prediction.api import OUTPUTS, predict

__all__ = ["OUTPUTS", "predict"]
