"""Finds the format that a chat template writes."""

from mlx_fill.parsers.detect.detection import Detection, detect_format

__all__ = ["Detection", "detect_format"]
