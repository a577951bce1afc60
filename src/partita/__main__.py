"""`python -m partita`, which is how launchers such as `torchrun` start the command."""

from partita.cli.app import main

main()
