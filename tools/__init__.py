"""For work on a checkout. Without this file, any installed `tools` package would hide them."""
