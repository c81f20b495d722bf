"""Every reach into mlx-lm's insides. Its models stay its own stock classes."""

import importlib
import resource
from unittest.mock import patch

_OPEN_FILES = 2048  # What mlx-lm asks for, since all of a model's weight files are open at once.


def _import_mlx_lm() -> None:
    """Its import sets both limits on open files. That lowers a higher hard limit for good, and fails
    under a lower one, so it is kept from doing so, and the soft limit is raised as far as is allowed.
    """
    with patch.object(resource, "setrlimit"):
        importlib.import_module("mlx_lm")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_import_mlx_lm()
