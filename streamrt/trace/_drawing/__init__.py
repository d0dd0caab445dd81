"""Showing a trace in time: as a summary, as a picture, or in a viewer."""
