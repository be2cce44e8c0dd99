"""Faster linear layers, norms and decode steps on a CPU. They are optional, and know nothing of sparse attention."""
