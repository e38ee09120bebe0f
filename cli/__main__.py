"""`python -m dinokit.cli`, for launchers that want a module."""

from dinokit.cli.main import main

main()
