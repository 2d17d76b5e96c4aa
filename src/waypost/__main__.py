"""`python -m waypost`, which is how a launcher starts the command on every rank."""

from waypost.cli import main

if __name__ == "__main__":
    main()
