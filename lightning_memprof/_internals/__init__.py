"""The private names that this package relies on: a module for each library, and `containers`.

`tests/packaging/test_private_names.py` fails when one of them moves. None of these modules imports its
library at the top, because every Trainer in the environment loads them.
"""
