"""The server, from the command line down to the engine."""
