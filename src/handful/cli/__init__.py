"""The `handful` command: arguments in, tables and messages out."""
