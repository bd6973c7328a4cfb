"""A run as a Python script says it.

`keywords.py` is the table, and `script.py` has the keywords that interact. A library with a loader of its own extends
both, in files of the same names in its own folder. `signatures.py` sorts the keywords that have no row.
"""
