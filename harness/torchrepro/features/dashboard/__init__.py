"""The compatibility dashboard: results files in, a static site out.

`archive` reads the files as `digests`; `tracks` lines them up by stack; `changes` and `board` say
what happened and how each stack stands; `pages`, `exports` and `feed` word it; `output` writes it.
"""
