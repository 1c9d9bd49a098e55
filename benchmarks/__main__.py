"""python -m benchmarks NAME [--help]"""

import ast
import sys
from importlib import import_module
from pathlib import Path


def main() -> None:
    sources = {path.stem: path.read_text() for path in sorted(Path(__file__).parent.glob("[!_]*.py"))}
    benchmarks = {name: source for name, source in sources.items() if "\ndef main(" in source}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        lines = (
            f"  {name:12} {ast.get_docstring(ast.parse(text)).splitlines()[0]}" for name, text in benchmarks.items()
        )
        sys.exit("\n".join([f"Usage: {__doc__}", *lines]))
    name = sys.argv.pop(1)
    sys.argv[0] = f"python -m benchmarks {name}"
    import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    main()
