"""Reads the files that users name."""

from pathlib import Path

from mlx_fill.configs.errors import UserError


def read_text(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"Cannot read {path}: it is not UTF-8 text.") from None
