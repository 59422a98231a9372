"""What touches processes, devices and files on behalf of the layers above."""
