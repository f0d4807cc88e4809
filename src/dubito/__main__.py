"""`python -m dubito` is the `dubito` command."""

from dubito.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
