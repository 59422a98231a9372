"""What looks at a watched program's calls. `Settings.observers` names modules of this package."""
