"""The compatibility dashboard: results files in, a static site out.

`histories` lines the runs up by stack. `events` says what happened, and `overview` how each stack
stands. `pages`, `exports` and `feed` put that into words, and `output` writes it.
"""
