"""The figures of a report.

`contents.py` lists them. Each other module draws one kind, and words its captions, except for `style.py`,
`panels.py` and `heat_maps.py`, which hold what they share.
"""
