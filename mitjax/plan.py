"""`python -m mitjax.plan` is `mitjax plan`."""

from mitjax.commands.plan import main

if __name__ == "__main__":
    raise SystemExit(main())
