"""The streaming parser."""
