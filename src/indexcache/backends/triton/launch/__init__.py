"""Shaping each op's launches for an architecture. Every launcher takes its name first."""

from indexcache.backends.triton.launch.attention import sparse_attention
from indexcache.backends.triton.launch.rows import hadamard, write_cache
from indexcache.backends.triton.launch.scores import index_scores
from indexcache.backends.triton.launch.selection import select, topk

__all__ = ["hadamard", "index_scores", "select", "sparse_attention", "topk", "write_cache"]
