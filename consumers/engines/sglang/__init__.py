"""Stock SGLang servers as engines. `plugin` and `probe` run inside the server, and need only torch."""
