"""A SLURM job suite for large-batch distributed training."""

__version__ = "0.1.0"
