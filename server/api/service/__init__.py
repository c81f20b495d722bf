"""The path of a POST, from its body to the last event of its reply."""
