"""One module for each group of commands, with their options and handlers.

A handler imports its job and `cli.tables` when it is called, so `--help` and the other commands do not load them.
"""
