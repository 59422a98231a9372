"""Whole jobs built on the services: bisect, nightly, dashboard, capture, shrink, export."""
