"""The functions of mlx-lm that are used as they are."""

from mlx_lm.sample_utils import apply_min_p, apply_top_p
from mlx_lm.utils import load_config, load_model, sharded_load

__all__ = ["apply_min_p", "apply_top_p", "load_config", "load_model", "sharded_load"]
