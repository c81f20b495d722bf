"""The command line, and the rooms behind it: bench, api, prompt and engine."""
