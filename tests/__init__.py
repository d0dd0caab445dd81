"""A regular package, since any installed `tests` would hide a namespace package of that name."""
