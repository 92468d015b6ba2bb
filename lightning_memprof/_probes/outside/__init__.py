"""Finds growth that is in none of torch's tensors: on the host, in a loader's workers, and on a GPU.

A cheap meter is read between batches. Only once it keeps rising are Python's objects weighed, twice, to see
which holder grew. A few steps are then traced, to see under which line.
"""
