"""Where work escapes the modes: following it there, or else naming it as a gap."""
