"""The smallest form of a failing case, and its workarounds."""
