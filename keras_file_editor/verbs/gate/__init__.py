"""`check`: whether a file would run code, holds NaN, or will not load. Nothing of it is run.

`containers.py` walks every file and member, as any loader might, and hands each to `pickles.py`,
`configs.py` or `graphs.py`. They work from allow-lists, so what they do not know is a finding.
"""
