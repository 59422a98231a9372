"""Running cells: the runner, its fork server, supervision and the sharing of devices."""
