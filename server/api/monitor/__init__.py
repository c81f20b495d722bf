"""What the server tells its owner."""
