"""An unexpected exception, as the log may show it while a request is being handled."""

import traceback


def trace_without_text(error: BaseException) -> str:
    """Its type and its stack. Its message is left out, since that may quote the request."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
