"""The whole benchmark. It takes the options of `rejectbench run`."""

import sys

if __name__ == "__main__":
    # Python puts this folder first, where our models/ would hide a user's own.
    sys.path[0] = ""
    from rejectbench.bench.cli import main

    main(["run", *sys.argv[1:]])
