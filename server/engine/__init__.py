"""The one thread that owns MLX: scheduler, step, sampler and caches. No HTTP, no format names."""
