"""`python -m mitjax.main` is `mitjax train`."""

from mitjax.commands.train import main

if __name__ == "__main__":
    raise SystemExit(main())
