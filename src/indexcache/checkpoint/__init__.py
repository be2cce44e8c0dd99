"""Models on disk: loading them, saving them, and telling one from another."""
