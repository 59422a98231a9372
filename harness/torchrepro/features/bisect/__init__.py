"""Finding the version that broke, fixed or slowed a case or a command."""
