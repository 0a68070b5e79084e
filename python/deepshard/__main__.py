"""`python -m deepshard` is the `deepshard` command."""

from deepshard_cli import main

main()
