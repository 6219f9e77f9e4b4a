"""`python -m mitjax.predict` is `mitjax predict`."""

from mitjax.commands.predict import main

if __name__ == "__main__":
    raise SystemExit(main())
