"""`python -m mitjax.calibrate` is `mitjax calibrate`."""

from mitjax.commands.calibrate import main

if __name__ == "__main__":
    raise SystemExit(main())
