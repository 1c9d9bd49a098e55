"""Fetch the images that show some classes from Open Images, as train and validation folders in COCO's format."""

import argparse
import sys

from dino_extend.core.errors import DinoExtendError
from dino_extend.fiftyone_bridge.open_images import fetch_open_images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="+", metavar="CLASS", help='such as "Baseball bat"')
    parser.add_argument("-o", "--output-dir", default="data", metavar="DIR", help="default: data")
    parser.add_argument(
        "--keep", nargs="*", default=["Person"], metavar="CLASS", help="further classes to keep; default: Person"
    )
    parser.add_argument("--max-images", type=int, metavar="N", help="in each split; default: all")
    try:
        print(fetch_open_images(**vars(parser.parse_args())))
    except DinoExtendError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
