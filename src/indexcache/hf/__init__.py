"""The adapter for transformers: `patch`, and what it needs to know of that library's models, masks and caches."""
