class UserError(Exception):
    """A mistake that the user can mend. The command line prints it as one line, with no traceback."""
