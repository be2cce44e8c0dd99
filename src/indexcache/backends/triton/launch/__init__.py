"""Shaping each op's launches for an architecture. Every launcher takes its name first."""

from indexcache.backends.triton.launch.attention_launch import sparse_attention
from indexcache.backends.triton.launch.row_launch import hadamard, write_cache
from indexcache.backends.triton.launch.score_launch import index_scores, pooled_scores
from indexcache.backends.triton.launch.topk_launch import select, topk

__all__ = ["hadamard", "index_scores", "pooled_scores", "select", "sparse_attention", "topk", "write_cache"]
