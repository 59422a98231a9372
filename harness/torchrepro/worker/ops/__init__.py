"""Recording and changing single operator calls."""
