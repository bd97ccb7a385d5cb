"""The output directory of a run or a search."""
