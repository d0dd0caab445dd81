"""Finding the races in a trace."""
