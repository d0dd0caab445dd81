"""A PTX interpreter that runs many threads at once, with a NumPy array for each register."""
