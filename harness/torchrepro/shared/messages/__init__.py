"""Every message between the runner and the worker, and the records that they carry."""
