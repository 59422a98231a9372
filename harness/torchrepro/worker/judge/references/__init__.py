"""Running a subject under the oracles, on the device that suits it."""
