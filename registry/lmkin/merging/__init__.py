"""Merging an adapter into its base: exactly or not at all, and a few rows at a time.

An adapter and a base become a `MergePlan` from their headers alone: one `Recipe` for each tensor of the output. The
engine then streams the recipes to disk. Everything that can be refused is refused while planning.
"""

from lmkin.merging.job import merge_adapter
from lmkin.merging.report import MergeReport

__all__ = ["MergeReport", "merge_adapter"]
