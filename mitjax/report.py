"""`python -m mitjax.report` is `mitjax report`."""

from mitjax.commands.report import main

if __name__ == "__main__":
    raise SystemExit(main())
