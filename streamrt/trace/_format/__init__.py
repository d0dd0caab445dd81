"""What a trace holds and where its files lie, shared by those who write and read it."""
