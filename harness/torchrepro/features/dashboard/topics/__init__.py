"""What the site says of cases, faults, changes, releases and fuzzing."""
