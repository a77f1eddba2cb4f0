"""Runs the command as `python -m layerline_cli`."""

from layerline_cli.main import main

main()
