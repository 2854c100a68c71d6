"""One process of `launch.ranks`: calls a module's `work`, and prints what that returns."""

import importlib
import json
import os
import sys

if __name__ == "__main__":
    module, library, rank, arguments = json.loads(sys.argv[1])
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"]) if rank is None else rank
    result = importlib.import_module(module).work(library, rank, *arguments)
    if rank == 0:
        print(json.dumps(result))
