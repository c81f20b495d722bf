"""An HTTP client that times any server."""
