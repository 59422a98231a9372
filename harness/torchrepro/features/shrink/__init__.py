"""The smallest form of a failing case, and the ways round it."""
