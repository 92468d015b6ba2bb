"""A package for each framework, which turns its hooks into calls of the step machine.

No driver imports another.
"""
