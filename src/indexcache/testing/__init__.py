"""indexcache as an oracle for other people's kernels. docs/reference/oracle.md has an example."""

from indexcache.testing.kernels import check_kernels
from indexcache.testing.selections import assert_same_selection

__all__ = ["assert_same_selection", "check_kernels"]
