"""The nightly: one job for each environment and place, run here or through Slurm."""
