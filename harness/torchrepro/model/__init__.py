"""Records and decisions. Pure: no torch, no I/O."""
