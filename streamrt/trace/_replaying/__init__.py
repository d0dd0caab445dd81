"""Running a trace again, and comparing the results."""
