"""Right operators on wrong state."""
