"""Model in, `[rows, dim]` out: hooks, one file for each layer family, and bases."""
