# Linux, on the CPU. Docker on a Mac has no Metal: there, run `uv run mlx-fill serve` instead.
FROM python:3.12-slim

COPY pyproject.toml README.md LICENSE /src/
COPY server /src/server
COPY fill /src/fill
COPY parsers /src/parsers
COPY configs /src/configs
# uv, unlike pip, reads from pyproject.toml which of mlx-vlm's dependencies to leave out.
RUN pip install --no-cache-dir 'uv<1' && cd /src && uv pip install --system --no-cache '.[vision]' && rm -rf /src

RUN useradd --create-home mlx && install -d -o mlx /home/mlx/.cache
USER mlx
VOLUME /home/mlx/.cache

# Beyond loopback the server wants MLX_FILL_API_KEY, or MLX_FILL_ALLOW_NO_KEY=1.
ENV MLX_FILL_HOST=0.0.0.0 MLX_FILL_PORT=8080
EXPOSE 8080
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import os, urllib.request as u; u.urlopen(f'http://127.0.0.1:{os.environ[\"MLX_FILL_PORT\"]}/health', timeout=5)"]
ENTRYPOINT ["mlx-fill"]
CMD ["serve"]
