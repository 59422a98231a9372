"""The compatibility dashboard: results files in, a static site out."""
