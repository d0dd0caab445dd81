"""Reading a trace, and the order and the data flow that follow from its records."""
