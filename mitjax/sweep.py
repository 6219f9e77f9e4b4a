"""`python -m mitjax.sweep` is `mitjax sweep`."""

from mitjax.commands.sweep import main

if __name__ == "__main__":
    raise SystemExit(main())
