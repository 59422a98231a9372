"""torch's backends: their flags, the stack's probe, which kernels ran, and timing."""
