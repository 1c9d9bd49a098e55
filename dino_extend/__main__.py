"""`python -m dino_extend`."""

from dino_extend.cli import main

if __name__ == "__main__":
    main()
