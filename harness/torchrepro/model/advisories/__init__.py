"""What published runs show of each bundled report, and what follows for other stacks."""
