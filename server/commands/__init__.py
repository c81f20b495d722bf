"""One module for each command: `add_arguments` and `run`. Heavy imports wait until `run`."""
