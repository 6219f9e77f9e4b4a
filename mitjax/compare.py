"""`python -m mitjax.compare` is `mitjax compare`."""

from mitjax.commands.compare import main

if __name__ == "__main__":
    raise SystemExit(main())
