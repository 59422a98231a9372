"""The compatibility dashboard: results files in, a static site out.

`histories` lines the runs up by stack. `events` says what happened, and `overview` how each stack
stands. `content` adds the faults, the moves between releases and the feed. `pages`, `exports` and
`script_data` put that into files, and `output` writes them.
"""
