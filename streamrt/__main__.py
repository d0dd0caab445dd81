"""`python -m streamrt` is the `streamrt` command."""

from streamrt.cli import main

main()
